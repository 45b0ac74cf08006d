"""What TorchServe's code in the front and in the workers shares."""

from typing import Any, Literal, NamedTuple

from msgspec import Struct

VERSION = "0.12.0"
CODEC = "torchserve"
# No client can send a header whose name starts with a colon.
REQUEST_ID = b":request-id"
NAMED_INPUTS = b":inputs"  # This header marks a body that is a marshalled dict of bytes.
RAISED_STATUS = b"x-handler-status"  # The status that a handler raised, if the reply's differs.
WORKFLOW_KEY = "workflow"  # This key of a graph's `about` holds the workflow's description.
WORKFLOW_REQUEST = ":request"  # The workflow's input has this name, which no node can have.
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
    origin: str  # This names the archive in messages.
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
    workers: int = 1  # The number of workers that share the cores.
    lanes: int = 1  # The most batches that a worker may run at once, if its handler proves thread-safe.
    metrics: tuple[MetricSpec, ...] | None = None  # None if nobody reads a handler's metrics.


class WorkflowOrder(Struct, frozen=True):
    url: str
    workflow_store: str
    model_store: str
    scratch: str  # A new folder for downloaded and unpacked files.
    allowed_urls: tuple[str, ...] | None
    settings: dict[str, Any]  # These are added to every node's settings.


class PlannedWorkflow(Struct, frozen=True):
    graph: Any = None
    failure: str = ""  # Why one of its nodes cannot work.
    refusal: tuple[int, str, str, str] | None = None
