"""Compile the PyTorch modules inside users' code. Read `site.py` first."""
