"""Konduit's Python SDK of 2019, on haizen."""

from . import inference
from .client import Client
from .inference import *  # noqa: F403
from .server import Server

__all__ = ["Client", "Server", *inference.__all__]
