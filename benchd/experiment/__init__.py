"""Runs that end and report."""
