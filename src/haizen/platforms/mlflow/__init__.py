"""MLflow's model folders, and the bodies of its scoring server."""
