"""A handler's failures. haizen's routes give the cause, and TorchServe's give TorchServe's wording."""

from typing import Any

from haizen.core.errors import HaizenError, ModelError
from haizen.host.tracebacks import summary
from haizen.platforms.torchserve.errors import Refusal


class PredictionException(Exception):
    def __init__(self, message: Any, error_code: int = 500) -> None:
        super().__init__(message)
        self.message, self.error_code = message, error_code

    def __str__(self) -> str:
        return f"{self.message} : {self.error_code}"


class HandlerFailed(ModelError):
    def __init__(self, cause: str, status: int, message: str) -> None:
        super().__init__(cause)
        self.refusal = Refusal(status, "InternalServer", message)


def failure_of(error: BaseException) -> HandlerFailed:
    if isinstance(error, HandlerFailed):
        return error
    if isinstance(error, PredictionException):
        status = error.error_code if error.error_code in range(200, 600) else 500
        failure = HandlerFailed(str(error.message), status, str(error.message))
        failure.status = status if status >= 400 else 500
        return failure
    cause = f"the model failed: {summary(error)}"
    if isinstance(error, MemoryError) or "CUDA" in str(error):
        return HandlerFailed(cause, 507, "Out of resources")
    failure = HandlerFailed(cause, 503, "Prediction failed")
    if isinstance(error, HaizenError) and error.status < 500:
        failure.args, failure.status, failure.code = error.args, error.status, error.code
    return failure
