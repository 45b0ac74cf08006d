"""Control for one of several fronts that share a state."""
