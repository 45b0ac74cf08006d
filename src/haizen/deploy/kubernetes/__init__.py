"""Manifests that run haizen on Kubernetes: by itself, under KServe, or on a KubeRay cluster."""
