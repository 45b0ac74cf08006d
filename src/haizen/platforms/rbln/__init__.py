"""Rebellions' RBLN SDK: its `rebel` API, on haizen's compiler and engines."""
