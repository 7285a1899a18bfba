"""Generates the Grafana dashboards: `python -m dashboards`."""
