"""When to send it, and what came of it."""
