"""Where haizen can run: an edge device, a Ray cluster, Kubernetes and a container image."""
