"""The task answer."""
