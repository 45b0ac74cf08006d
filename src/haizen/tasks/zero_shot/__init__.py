"""The task zero-shot."""
