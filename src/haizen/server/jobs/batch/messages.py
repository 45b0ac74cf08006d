"""What a job's process and the front say to each other, in the frames of `runtime.framing`.

front -> job   a Start as JSON, then (number, (status, headers, body, whether it failed)) for each request
job -> front   (ASK, number, request), (PROGRESS, *progress), (NOTE, text), (WARNING, text),
               and last (END, problem)
"""

from typing import Any, NamedTuple

from msgspec import Struct

from haizen.core.predictor import Signature
from haizen.core.specs import BatchOptions

ASK, PROGRESS, NOTE, WARNING, END = "ask", "progress", "note", "warning", "end"
EVERY_RECORD_FAILED = "every record failed; the output says why"


class Order(Struct, frozen=True):
    options: BatchOptions
    model: str  # This key differs between any two models, so that one output never mixes their answers.
    layout: str = ""  # A platform's layout, by its name in `LAYOUTS`. Empty means haizen's own.
    settings: dict[str, Any] = {}  # The settings of that layout.
    # A server's id for the job. With it, the job overwrites its output only once, however often it restarts.
    job: str = ""
    # A server's job runs from a snapshot of its model, and so needs neither of these two fields.
    remote_model: str = ""  # A digest of what was fetched for the model.
    # The files beside the model's code that `model` does not cover, with their times and sizes.
    model_files: dict[str, tuple[int, int]] = {}


class Start(Struct, frozen=True):
    order: Order
    signature: Signature
    window: int  # How many requests may be in flight at once.
    body_limit: int


class Progress(NamedTuple):
    done: int
    failed: int
    total: int | None
    notices: dict[str, int]  # For each kind of notice, the number of records that have one.
