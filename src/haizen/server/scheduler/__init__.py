"""Endpoints, deployments, their queues and their replicas."""
