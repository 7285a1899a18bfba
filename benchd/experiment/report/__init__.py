"""Runs and verdicts as tables, files for CI, and a page with plots."""
