"""The half that runs in the front."""
