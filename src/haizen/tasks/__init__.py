"""What surrounds a graph: instances in, answers out."""
