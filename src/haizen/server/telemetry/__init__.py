"""Metrics, traces, logs and captured requests."""
