"""The long-running canary."""
