"""What the two halves say to each other."""

from typing import Any, Literal, NamedTuple

from msgspec import Struct

VERSION = "0.12.0"
CODEC = "torchserve"
# No client can send a header whose name starts with a colon.
REQUEST_ID = b":request-id"
NAMED_INPUTS = b":inputs"  # The body is a marshalled dict of bytes.
RAISED_STATUS = b"x-handler-status"  # On a reply whose own status is another.
WORKFLOW_KEY = "workflow"  # In its graph's `about`: its description.
WORKFLOW_REQUEST = ":request"  # Its input, by a name that no node has.
SEQUENCE_ID = "ts_request_sequence_id"

MetricType = Literal["counter", "gauge", "histogram"]
Envelope = Literal["body", "json", "kserve", "kservev2"]


class MetricSpec(Struct, frozen=True):
    name: str
    type: MetricType
    unit: str = ""
    dimensions: tuple[str, ...] = ()


class Reading(NamedTuple):
    """One value of a handler's metric."""

    name: str
    type: MetricType
    unit: str
    dimensions: tuple[str, ...]
    labels: tuple[str, ...]
    value: float
    request_id: str


class HandlerSpec(Struct, frozen=True):
    """What a worker needs to load a handler."""

    name: str
    origin: str  # The archive, for messages.
    folder: str
    manifest: dict[str, Any]
    handler: str
    batch_size: int = 1
    batch_delay: float = 0.1
    may_retry: bool = True
    is_continuous: bool = False
    envelope: Envelope | None = None
    decodes_input: bool = True
    limits_pixels: bool = True
    max_response_bytes: int | None = None
    gpu: int | None = None
    workers: int = 1  # Those that share the cores.
    metrics: tuple[MetricSpec, ...] | None = None  # None if nobody reads a handler's metrics.


class WorkflowOrder(Struct, frozen=True):
    url: str
    workflow_store: str
    model_store: str
    scratch: str  # A new folder.
    allowed_urls: tuple[str, ...] | None
    settings: dict[str, Any]  # For each node.


class PlannedWorkflow(Struct, frozen=True):
    graph: Any = None
    failure: str = ""  # Why one of its nodes cannot work.
    refusal: tuple[int, str, str, str] | None = None
