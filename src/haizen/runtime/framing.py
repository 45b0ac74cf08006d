"""Messages between the front and a worker: a length, then a marshalled tuple. Standard library only.

Each lane has its own socket, on which batches and their results alternate:
    front -> worker   (batch number, alone, [(body's size, headers, query, codec, compare with), ...]),
                      and last, if any request is logged, traced or captured, [a Note or None, ...];
                      then the bodies as they are, which spares two copies of each
    worker -> front   LONG, if the batch is one that short requests should pass, then
                      WANTS_HELP, if the batch can spread over idle lanes, then
                      (position, (status, headers, body)) for each streamed piece, then
                      {findings}, if a request is traced or captured, then
                      [(status, headers, body, whether it failed[, summary]), or None if handed back, ...]
An idle lane may be lent to another's batch. Cancelling position 0 of the loan recalls it:
    front -> worker   [the loan's batch number, the other lane, that lane's batch number]
    worker -> front   HAS_HELPED
The control socket carries the rest:
    front -> worker   (loader, arguments, autotune, whether it is users' code, its output's mark) once, then
                      (lane, batch number, position) to cancel
    worker -> front   (READY, description as JSON), (FAILED, message), then
                      (HEARTBEAT, ({batch number: seconds stalled}, seconds in each stage, drift by feature));
                      (REPORT, anything) at any time; (CHANGED, description as JSON) after READY
"""

import marshal
import socket
import struct
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO

READY, FAILED, HEARTBEAT, REPORT, CHANGED = "ready", "failed", "heartbeat", "report", "changed"
LONG, WANTS_HELP, HAS_HELPED = "long", "wants help", "has helped"
HEARTBEAT_SECONDS = 0.5

# A note holds a request's id, its ticket on a pipeline's link, whether it is traced, and whether its inputs
# are captured.
Note = tuple[str, int, bool, bool]
# A span holds its name, its start and end in Unix time, whether it failed, and the spans inside it.
Span = tuple[str, float, float, bool, Sequence["Span"]]
STEP_SPAN = "step "  # This prefix and a pipeline step's name make the name of the step's span.

_LENGTH = struct.Struct("<Q")
_WORTH_A_COPY_BYTES = 1 << 20


def frame_parts(message: Any) -> tuple[bytes, bytes]:
    payload = marshal.dumps(message)
    return _LENGTH.pack(len(payload)), payload


def frame(message: Any) -> bytes:
    return b"".join(frame_parts(message))


def send(connection: socket.socket, parts: Sequence[bytes]) -> None:
    """Sends the parts in one write, unless the last is so large that copying it would cost more."""
    for part in parts if len(parts[-1]) > _WORTH_A_COPY_BYTES else [b"".join(parts)]:
        connection.sendall(part)


def read_frames(stream: BinaryIO) -> Iterator[Any]:
    """Blocks for each message, and ends when the other side closes."""
    while len(head := stream.read(_LENGTH.size)) == _LENGTH.size:
        (length,) = _LENGTH.unpack(head)
        payload = stream.read(length)
        if len(payload) < length:
            return
        message = marshal.loads(payload)
        del payload  # The payload may be large, and this generator lives as long as the worker.
        yield message
        del message


def take_frames(buffer: bytearray) -> Iterator[Any]:
    """Removes and yields the whole messages at the start of `buffer`."""
    while len(buffer) >= _LENGTH.size:
        end = _LENGTH.size + _LENGTH.unpack_from(buffer)[0]
        if len(buffer) < end:
            return
        message = marshal.loads(memoryview(buffer)[_LENGTH.size : end])
        del buffer[:end]
        yield message
