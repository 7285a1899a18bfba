"""Work that ends with a result: benchmarks, sweeps, plans and checks."""
