"""The task of a bare graph."""
