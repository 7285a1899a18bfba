"""Timed HTTP and gRPC clients, and the credentials that they send."""
