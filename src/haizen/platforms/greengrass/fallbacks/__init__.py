"""This folder goes on `sys.path` after a function's code, so the function's own modules win."""
