"""GPU energy and the servers' own metrics."""
