"""A simulated inference server, for the demo and for injecting faults."""
