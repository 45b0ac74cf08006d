"""The task tag-text."""
