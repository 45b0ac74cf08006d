"""What passes between the agent and a function's processes."""

import json
import re
from typing import Any

from msgspec import Struct

from haizen.core.messages import Request

# This variable names the agent's unix socket. A function sends it frames of (operation, arguments), and gets
# back (whether it worked, value).
SOCKET_VARIABLE = "HAIZEN_EDGE_SOCKET"
CONTEXT_HEADER = b"client-context"


class Wanted(Struct, frozen=True):
    code: str
    handler: str
    models: dict[str, str]
    volumes: dict[str, str]
    folder: str  # Archives are unpacked here.


class Prepared(Struct, frozen=True):
    code: str  # The folder of the function's code.
    handler: str  # module.function
    mounts: dict[str, str]  # Maps the path that the function expects to the real one.
    folder: str
    packages: str | None


def invocation(payload: bytes, topic: str | None, context: dict[str, Any] | None = None) -> Request:
    context = context or ({"custom": {"subject": topic}} if topic else {})
    return Request(payload, [(CONTEXT_HEADER, json.dumps(context).encode())], codec="verbatim")


def function_name(given: str) -> str:
    """Extracts the function's name from NAME, NAME:ALIAS or an ARN."""
    return re.sub(r"^arn:.*?:function:", "", given).partition(":")[0]
