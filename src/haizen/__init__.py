"""haizen serves a model, compiled for this machine, and checks that its answers hold.

The public Python API is what `__all__` names. Everything else is internal.
"""

__version__ = "0.1.0"

__all__ = ["__version__"]
