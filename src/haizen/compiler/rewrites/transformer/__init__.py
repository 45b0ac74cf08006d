"""Rewrite a transformer encoder's graph so that it gives the same answers with less work."""
