"""One call of a handler, for several requests."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from haizen.core.errors import Cancelled
from haizen.core.messages import Reply
from haizen.core.predictor import Call
from haizen.platforms.torchserve.messages import HandlerSpec
from haizen.platforms.torchserve.worker.context import Context, RequestProcessor
from haizen.platforms.torchserve.worker.envelopes import open_envelope
from haizen.platforms.torchserve.worker.failures import HandlerFailed, failure_of
from haizen.platforms.torchserve.worker.replies import make_reply
from haizen.platforms.torchserve.worker.rows import read_input

_STREAMING = (b"ts_stream_next", b"true")


@dataclass(eq=False)
class Item:
    """One request in a batch. Handlers change their rows in place, so each retry parses it again."""

    call: Call
    position: int  # The index among the call's instances.
    spec: HandlerSpec
    outcome: Reply | Exception | None = None
    has_sent: bool = False
    _unsent: list[bytes] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.read()

    def read(self) -> None:
        self.input = read_input(self.call.instances[self.position], self.spec.decodes_input)
        self.processor = RequestProcessor(self.input.headers)
        try:
            self.opened = open_envelope(self.input, self.spec)
        except Exception as error:
            raise failure_of(error) from error

    @property
    def is_a_prediction(self) -> bool:
        return "True" not in (self.input.headers.get("explain"), self.input.headers.get("describe"))

    def send(self, value: Any) -> None:
        self.has_sent = True
        if self.outcome is None and (reply := self._reply(lambda: value)):
            if self.call.may_stream:
                self.call.send(reply._replace(headers=[*reply.headers, _STREAMING]))
            else:
                self._unsent.append(reply.body)

    def finish(self, outputs: list[Any]) -> None:
        if self.outcome is None and (reply := self._reply(lambda: self.opened.close(outputs))):
            self.outcome = reply._replace(body=b"".join([*self._unsent, reply.body]))

    def _reply(self, value: Callable[[], Any]) -> Reply | None:
        try:
            return make_reply(value(), self.processor, self.spec.max_response_bytes)
        except Exception as error:
            self.outcome = failure_of(error)
            print(f"request {self.input.request_id} failed: {self.outcome}")
            return None


def run_batch(items: Sequence[Item], handle: Callable[[list[Any]], Any], context: Context) -> None:
    """Gives each item its outcome, or raises. With continuous batching, it calls until each has stopped."""
    by_id = {item.input.request_id: item for item in items}

    def send_pieces(pieces: Any, request_ids: Mapping[int, str]) -> None:
        for index, request_id in request_ids.items():
            if request_id in by_id:
                by_id[request_id].send(pieces[index])
        if not any(item.call.is_wanted() for item in items):
            raise Cancelled("the client left")

    context.send_pieces = send_pieces
    while items:
        context.request_ids = {index: item.input.request_id for index, item in enumerate(items)}
        context.request_processor = [item.processor for item in items]
        context.metrics.request_ids = context.request_ids
        started = time.perf_counter()
        outputs = handle([each for item in items for each in item.opened.inputs])
        context.metrics.add_time("PredictionTime", round((time.perf_counter() - started) * 1000, 2))
        for index, (item, share) in enumerate(zip(items, _shares(outputs, items), strict=True)):
            if item.spec.is_continuous and _goes_on(context, index, share[0]):
                item.send(share[0])
            else:
                item.finish(share)
        items = [item for item in items if item.outcome is None and item.call.is_wanted()]


def _goes_on(context: Context, index: int, output: Any) -> bool:
    has_stopped = context.stopping_criteria[index](output) if context.stopping_criteria else None
    return has_stopped is not None and not has_stopped


def _shares(outputs: Any, items: Sequence[Item]) -> list[list[Any]]:
    if not isinstance(outputs, list):
        cause = f"the handler must return a list; it returned a {type(outputs).__name__}"
        raise HandlerFailed(cause, 503, "Invalid model predict output")
    if len(items) == 1 and items[0].spec.envelope in ("kserve", "kservev2"):
        return [outputs]  # These envelopes need not give one output for each input.
    counts = [len(item.opened.inputs) for item in items]
    if len(outputs) != sum(counts):
        cause = f"the handler returned {len(outputs)} answers for {sum(counts)} inputs"
        raise HandlerFailed(cause, 503, "number of batch response mismatched")
    remaining = iter(outputs)
    return [[next(remaining) for _ in range(count)] for count in counts]
