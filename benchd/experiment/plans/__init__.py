"""Plans: sweeps that start their own server in Docker and set GPU power limits."""
