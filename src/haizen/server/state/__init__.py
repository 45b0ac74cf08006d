"""The stored records and keys, in SQLite or PostgreSQL."""
