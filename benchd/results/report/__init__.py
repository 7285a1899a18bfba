"""Runs and verdicts as tables, files for CI, and an HTML page with plots."""
