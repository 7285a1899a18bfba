"""A stand-in server for the demo and for faults."""
