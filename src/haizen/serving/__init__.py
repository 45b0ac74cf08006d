"""Endpoints, deployments, queues and replicas. Runs in the front process."""
