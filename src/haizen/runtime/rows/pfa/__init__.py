"""The Portable Format for Analytics, version 0.8.1: a document is type-checked and compiled to closures."""

from haizen.runtime.rows.pfa.engine import Engine, load_pfa

__all__ = ["Engine", "load_pfa"]
