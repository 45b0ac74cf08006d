"""A model's files: what kind a source is, where it lies, whether it changed, and its snapshots."""
