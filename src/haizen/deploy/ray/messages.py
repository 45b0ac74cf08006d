"""The messages between a front, its Ray driver and the nodes, in the frames of `runtime.framing`.

The driver is the process that holds the front's connection to Ray:
    front -> driver    (ACTOR, number, a PlacementRequest as JSON), (COUNT, number, None) or
                       (LEAVE, number, None)
    driver -> front    (JOINED, "") or (FAILED, why) once, then
                       (number, an ActorAddress as JSON or the count of nodes, why there is none)

Requests do not pass through Ray. The front connects to a replica actor's port, and opens each connection
with `GREETING`. The first is numbered `CONTROL_CONNECTION`, and one more follows for each of the worker's
sockets. Closing the control connection ends the worker. It carries:
    front -> actor     a WorkerConfig as MessagePack
    actor -> front     (PULSE, (the worker's CPU ticks, whether it is stopped)) and (PRINTED, bytes) at any
                       time; (FAILED, why) or (PREPARED, (launch, limits)); then (EXITED, how)

A batch job's flow is the process that runs its Ray Data pipeline. A block is a group of records:
    front -> flow      a Flow as JSON
    flow -> front      (JOINED, "") or (FAILED, why) once, (COUNT, workers), then any of
                       (ANSWERED, (block's number, Answers)) and (FAILED, why)
    front -> feed      (block's number, [request, ...])
"""

import struct
from typing import Any, NamedTuple

from msgspec import Struct

from haizen.core.model_spec import Autotune
from haizen.core.settings import Limits
from haizen.server.state.records import Snapshot

ACTOR, COUNT, LEAVE, JOINED, FAILED = "actor", "count", "leave", "joined", "failed"
PULSE, PRINTED, PREPARED, EXITED = "pulse", "printed", "prepared", "exited"
ANSWERED = "answered"
PULSE_SECONDS = 0.5

# A greeting holds the actor's secret, the front's random id for one worker, and the connection's number.
GREETING = struct.Struct("<32s16sH")
CONTROL_CONNECTION = 0xFFFF


class Artifact(Struct, frozen=True):
    """A model's files as one archive on the front's machine. Its id is the archive's checksum."""

    model: Snapshot
    file: str


class PlacementRequest(Struct, frozen=True):
    artifact: Artifact
    resources: dict[str, float]
    avoided_nodes: tuple[str, ...] = ()  # The ids of nodes to avoid, since they have a replica already.


class ActorAddress(Struct, frozen=True):
    """The address at which a replica actor that has the model's files accepts its front."""

    host: str
    port: int
    secret: bytes
    node: str


class WorkerConfig(Struct, frozen=True):
    name: str
    model: Snapshot
    limits: Limits
    autotune: Autotune
    environment: dict[str, str]  # These variables override the model's own in the worker.
    niceness: int


class Flow(Struct, frozen=True):
    name: str
    artifact: Artifact
    resources: dict[str, float]
    workers: int | None  # None means one worker for each node.
    feed: str  # The path of the unix socket from which blocks are read.


class Answers(NamedTuple):
    """The answers to one block of records."""

    results: list[tuple[Any, ...] | str]  # A string says why the job cannot continue.
    seconds: float
    printed: list[str]
    signature: bytes  # The model's signature as JSON, which is sent only for an empty block.
    least_size: int  # A block needs this many records to keep the worker's lanes busy.
