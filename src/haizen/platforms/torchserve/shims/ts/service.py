from haizen.platforms.torchserve.worker.failures import PredictionException

__all__ = ["PredictionException"]
