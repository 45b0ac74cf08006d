"""The state that several fronts share, in PostgreSQL. Start with store.py."""
