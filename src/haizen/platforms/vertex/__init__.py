"""Vertex AI: its container contract, its API, and the code that people wrote for it."""
