"""The snapshots of models that endpoints and jobs run from."""
