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
    model: str  # Differs between any two models, so that one job never holds the answers of both.
    layout: str = ""  # A platform's, by its name in `app.registry`.
    settings: dict[str, Any] = {}  # For that layout.
    job: str = ""  # A server's id for it. It overwrites only once, however often it is started.
    # A server's job runs a copy of its model, and needs neither of these.
    remote_model: str = ""  # A digest of what was fetched for the model.
    model_files: dict[str, tuple[int, int]] = {}  # Those that `model` leaves out, with their times and sizes.


class Start(Struct, frozen=True):
    order: Order
    signature: Signature
    window: int  # Requests that may be out at once.
    body_limit: int


class Progress(NamedTuple):
    done: int
    failed: int
    total: int | None
    notices: dict[str, int]  # By kind, how many records have one.
