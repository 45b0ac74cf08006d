"""Neo's runtime, for a folder with a haizen bundle or an original model."""

from haizen.platforms.greengrass.worker.dlr import VERSION, DLRModel

__version__ = VERSION
__all__ = ["DLRModel"]
