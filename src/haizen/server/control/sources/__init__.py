"""Sources that a server was started with or told to load. Each only edits its endpoint's record."""
