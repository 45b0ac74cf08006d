"""A function's calls to the agent."""

import os
import socket
import threading
from typing import Any

from haizen.core.errors import HaizenError
from haizen.platforms.greengrass.messages import SOCKET_VARIABLE
from haizen.runtime import framing

_own = threading.local()


def ask(operation: str, *arguments: Any, raises: type[Exception] = HaizenError) -> Any:
    if SOCKET_VARIABLE not in os.environ:
        raise raises("this works only in a function that `haizen edge` runs")
    message = framing.frame((operation, arguments))
    if getattr(_own, "pid", None) != os.getpid():  # Each thread and each fork needs its own socket.
        _own.socket = socket.socket(socket.AF_UNIX)
        _own.socket.settimeout(None)
        _own.socket.connect(os.environ[SOCKET_VARIABLE])
        _own.answers = framing.read_frames(_own.socket.makefile("rb"))
    # If this call is interrupted, the next one reconnects, so it cannot read this one's reply.
    _own.pid = None
    _own.socket.sendall(message)
    has_worked, value = next(_own.answers, (False, "the agent is stopping this function"))
    _own.pid = os.getpid()
    if not has_worked:
        raise raises(value)
    return value
