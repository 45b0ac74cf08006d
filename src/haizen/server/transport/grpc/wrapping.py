"""The base of the classes that wrap each method of a gRPC service."""

import abc
from typing import Any

import grpc


class WrappedService(grpc.GenericRpcHandler, abc.ABC):
    def __init__(self, service: Any) -> None:
        self._service = service
        self._handlers: dict[str, Any] = {}

    def service(self, handler_call_details: Any) -> Any:
        method = handler_call_details.method
        if method not in self._handlers and (handler := self._service.service(handler_call_details)):
            self._handlers[method] = self._wrapped(handler, method)
        return self._handlers.get(method)

    @abc.abstractmethod
    def _wrapped(self, handler: Any, method: str) -> Any:
        """Returns the handler to use in place of `handler`. It is called once for each method."""
