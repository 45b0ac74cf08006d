"""The worker's writing end of its control socket, which several threads share."""

import socket
import threading
from typing import Any

from haizen.runtime import framing

_lock = threading.Lock()
_socket: socket.socket | None = None


def connect(control: socket.socket) -> None:
    global _socket
    _socket = control


def send(kind: str, content: Any) -> None:
    if _socket:
        with _lock:
            _socket.sendall(framing.frame((kind, content)))


def report(content: Any) -> None:
    """Sends plain data from a predictor, such as a handler's metrics, to the front."""
    send(framing.REPORT, content)
