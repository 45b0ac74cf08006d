"""Finds a top-level key of a JSON body without parsing the body.

Nothing here validates JSON. The worker parses the whole body, and refuses it if a key is repeated or if it
names another model than the front found, so a request is never answered by a model that it did not name.
"""

import asyncio
import re

import msgspec

from haizen.core.errors import BadInput
from haizen.server.transport.bodies import still_arriving

_PIECE_BYTES = 64 * 1024  # Other requests get a turn after each piece.
_LOOKALIKES_AT_ONCE, _MAX_LOOKALIKES = 1000, 100_000
_COLON = re.compile(rb"\s{0,1000}:\s{0,1000}")
_NAME = re.compile(rb'null|"(?:[^"\\]|\\.){0,1024}"')


async def _value_start(body: bytes, key: str) -> int | None:
    """Returns the position of the value of a key of the outermost object, if it has that key."""
    quoted = f'"{key}"'.encode()
    position = depth = lookalikes = 0
    is_in_a_string, next_pause = False, _PIECE_BYTES
    while position < len(body):
        found = body.find(quoted, position + 1, position + _PIECE_BYTES + len(quoted))
        end = found if found >= 0 else position + _PIECE_BYTES
        piece = body[position:end].replace(b"\\\\", b"").replace(b'\\"', b"")
        parts = piece.split(b'"')
        outside = b"".join(parts[is_in_a_string::2])
        depth += outside.count(b"{") + outside.count(b"[") - outside.count(b"}") - outside.count(b"]")
        is_in_a_string ^= len(parts) % 2 == 0
        position = end + piece.endswith(b"\\")  # That backslash escapes the next byte.
        if found >= 0:
            if depth == 1 and not is_in_a_string and (colon := _COLON.match(body, found + len(quoted))):
                return colon.end()
            if (lookalikes := lookalikes + 1) > _MAX_LOOKALIKES:
                raise BadInput(f'"{key}" occurs over {_MAX_LOOKALIKES:,} times inside the body\'s values')
        if position >= next_pause or lookalikes % _LOOKALIKES_AT_ONCE == _LOOKALIKES_AT_ONCE - 1:
            next_pause = position + _PIECE_BYTES
            with still_arriving(body):  # Bodies arrive faster than they are scanned, and could pile up.
                await asyncio.sleep(0)
    return None


async def has_key(body: bytes, key: str) -> bool:
    """Returns whether the outermost object has the key. As in the worker, a null counts as absent."""
    start = await _value_start(body, key)
    return start is not None and not body.startswith(b"null", start)


async def model_in(body: bytes) -> str:
    """Returns the body's `model`, which is empty if it names none."""
    if (start := await _value_start(body, "model")) is None:
        return ""
    try:
        found = _NAME.match(body, start)
        name: str = msgspec.json.decode(found[0] if found else b"") or ""  # It refuses half a surrogate pair.
    except ValueError:
        raise BadInput("model must be the name of an endpoint, as a string").at_key("model") from None
    return name
