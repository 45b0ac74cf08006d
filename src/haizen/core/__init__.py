"""The types that every layer shares. Standard library only, and no I/O."""
