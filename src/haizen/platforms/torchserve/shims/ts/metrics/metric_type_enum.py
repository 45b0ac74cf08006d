from haizen.platforms.torchserve.worker.metrics import MetricTypes

__all__ = ["MetricTypes"]
