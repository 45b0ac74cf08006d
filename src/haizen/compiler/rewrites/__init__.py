"""Changes to an imported graph."""
