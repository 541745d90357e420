"""Probes and metrics. Internal."""
