"""Konduit's codec and Python steps, which run in workers."""
