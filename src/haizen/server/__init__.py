"""The front process. It imports no engine and no array library."""
