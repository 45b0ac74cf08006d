"""haizen's stand-in for TorchServe's `ts` package: what handlers import."""

from haizen.platforms.torchserve.messages import VERSION

__version__ = VERSION
