"""A state that several fronts share, in PostgreSQL. docs/fronts.md describes it; start with store.py."""
