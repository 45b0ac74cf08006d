"""The front's part in a pipeline: it starts the steps that need workers of their own."""
