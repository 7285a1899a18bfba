"""The statistics of a comparison of two live servers. No I/O."""
