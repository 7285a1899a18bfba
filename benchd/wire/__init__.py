"""Timed HTTP and gRPC streams."""
