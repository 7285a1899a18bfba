"""Statistics over records, free of I/O."""
