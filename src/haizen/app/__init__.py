"""The one place that assembles a server, and the registry of all that plugs in."""
