"""The Python client of a running server, which the commands use too."""
