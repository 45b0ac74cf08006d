"""Konduit's Python SDK of 2019, on haizen."""

from .inference import *  # noqa: F403
from .inference import __all__ as __all__
