"""Replicas and batch jobs on a Ray cluster."""
