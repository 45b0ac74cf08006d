"""Protobuf messages from a client, read in the front or in a worker."""

from typing import Any

from google.protobuf.message import DecodeError

from haizen.core.errors import BadInput


def parsed(kind: Any, body: bytes) -> Any:
    try:
        return kind.FromString(body)
    except DecodeError:
        raise BadInput("the request is not a valid message for this call") from None


def plain_parameters(parameters: Any) -> dict[str, Any]:
    """Converts a protobuf map whose values are each a oneof into a plain dict."""
    return {name: value for name, each in parameters.items() for _, value in each.ListFields()}
