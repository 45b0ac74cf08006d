"""This folder goes on `sys.path`."""
