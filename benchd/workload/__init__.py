"""What to send: synthetic prompts, datasets and traces, and what to expect in return."""
