"""What passes between the agent and a function's processes."""

import json
import re
from typing import Any

from msgspec import Struct

from haizen.core.messages import Request

# A Unix socket. Each frame to it is (operation, arguments), and each from it (whether it worked, value).
SOCKET_VARIABLE = "HAIZEN_EDGE_SOCKET"
CONTEXT_HEADER = b"client-context"


class Wanted(Struct, frozen=True):
    code: str
    handler: str
    models: dict[str, str]
    volumes: dict[str, str]
    folder: str  # For what must be unpacked.


class Prepared(Struct, frozen=True):
    code: str  # A folder.
    handler: str  # module.function
    mounts: dict[str, str]  # By destination.
    folder: str
    packages: str | None


def invocation(payload: bytes, topic: str | None, context: dict[str, Any] | None = None) -> Request:
    context = context or ({"custom": {"subject": topic}} if topic else {})
    return Request(payload, [(CONTEXT_HEADER, json.dumps(context).encode())], codec="verbatim")


def function_name(given: str) -> str:
    """From NAME, NAME:ALIAS or an ARN."""
    return re.sub(r"^arn:.*?:function:", "", given).partition(":")[0]
