"""Konduit-Serving as it was in 2019: its SDK, YAML files and routes."""
