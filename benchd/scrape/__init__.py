"""Reads GPU metrics and the servers' own metrics."""
