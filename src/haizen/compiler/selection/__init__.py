"""Decide which builds to try, check and time each, and choose one."""
