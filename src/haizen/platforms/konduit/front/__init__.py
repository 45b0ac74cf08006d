"""Konduit's routes, which run in the front."""
