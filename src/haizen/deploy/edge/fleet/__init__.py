"""Signed releases: publishing one, and taking one on a device."""
