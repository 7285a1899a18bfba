"""Readers of the record stream: Prometheus, OTLP and JSON Lines."""
