"""The task embed-image."""
