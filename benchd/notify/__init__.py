"""Notifications: turns the problems of probes into incidents, and tells webhooks about them."""
