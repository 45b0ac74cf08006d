"""The task fill-mask."""
