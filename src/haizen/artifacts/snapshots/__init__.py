"""Snapshots of a model's files: take one, check it, pack it for another machine, and store it."""
