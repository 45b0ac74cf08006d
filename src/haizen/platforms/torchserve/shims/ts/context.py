from haizen.platforms.torchserve.worker.context import Context, RequestProcessor

__all__ = ["Context", "RequestProcessor"]
