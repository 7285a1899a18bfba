"""Turns records into runs, and computes statistics, comparisons and reports from runs."""
