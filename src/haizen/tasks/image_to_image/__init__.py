"""The task image-to-image."""
