from haizen.platforms.torchserve.worker.metrics import Dimension

__all__ = ["Dimension"]
