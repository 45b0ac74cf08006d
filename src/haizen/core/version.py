"""haizen's version. The package's build reads it from here."""

__version__ = "0.2.0"
