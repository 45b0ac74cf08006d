"""Graphs of steps, served as one model."""
