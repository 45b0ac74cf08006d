"""haizen's own HTTP API."""
