"""The half that runs in workers."""
