"""What is recorded about a request while traces, JSON logs or capture are on, and only then."""

import contextvars
import itertools
import re
import time
import uuid
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from haizen.core.errors import HaizenError
from haizen.core.messages import Headers, Request, Result, header
from haizen.core.redaction import bytes_without_keys
from haizen.core.settings import MB
from haizen.runtime.framing import Note, Span

REQUEST_ID = b"x-request-id"
_SANE_ID = re.compile(rb"[A-Za-z0-9_.:=+/@-]{1,128}")
_MAX_STREAMED_BYTES = 16 * MB

_tickets = itertools.count(1)
_by_ticket: "weakref.WeakValueDictionary[int, Hop]" = weakref.WeakValueDictionary()


class TraceContext(Protocol):
    def follow(self, request: Request, endpoint: str, version: str) -> "Hop | None":
        """Is called just before a request joins a queue. Returns the hop that records it, if any."""
        ...


# This holds the request, or the pipeline's hop, that the current task works for.
TRACE_CONTEXT: contextvars.ContextVar[TraceContext | None] = contextvars.ContextVar(
    "trace_context", default=None
)


class RequestTrace:
    """One HTTP request or gRPC call."""

    def __init__(
        self,
        protocol: str,
        method: str,
        path: str,
        headers: Headers,
        new_hop: Callable[["RequestTrace", Request, str, str], "Hop | None"],
    ) -> None:
        self.protocol, self.method, self.path, self.headers = protocol, method, path, headers
        self.started, self._new_hop = time.time(), new_hop
        given = header(headers, REQUEST_ID)
        self.has_its_callers_id = bool(_SANE_ID.fullmatch(given)) and bytes_without_keys(given) == given
        self.request_id = given.decode() if self.has_its_callers_id else str(uuid.uuid4())
        self.client: str | None = None
        self.route: str | None = None  # The pattern of the route that matched.
        self.endpoint: str | None = None
        self.version: str | None = None
        self.status: int | None = None  # The HTTP status.
        self.grpc_status: str | None = None
        self.has_failed = False  # Whether the request failed through the server's fault.
        self.span: Any = None
        self.trace_id: str | None = None
        # A protocol that rewrites its messages for the worker sets this, so that a capture gets the original.
        self.as_sent: Callable[[], Captured] | None = None
        # Tasks that the request started may outlive it, and they inherit `TRACE_CONTEXT`.
        self.is_over = False

    def follow(self, request: Request, endpoint: str, version: str) -> "Hop | None":
        if self.is_over:
            return None
        self.endpoint, self.version = endpoint, version
        return self._new_hop(self, request, endpoint, version)


def current_request_trace() -> RequestTrace | None:
    trace_context = TRACE_CONTEXT.get()
    return trace_context if isinstance(trace_context, RequestTrace) and not trace_context.is_over else None


def unique_request_id() -> bytes:
    """Returns the current request's id, or a new id if the caller chose it, since callers may repeat one."""
    request_trace = current_request_trace()
    return (
        request_trace.request_id
        if request_trace and not request_trace.has_its_callers_id
        else str(uuid.uuid4())
    ).encode()


@dataclass
class Captured:
    body: bytes
    inputs: list[tuple[str, bytes]] | None = None  # Each instance, with its suffix if that is known.
    reply: bytearray = field(default_factory=bytearray)
    reply_type: bytes = b""
    is_cut_short: bool = False


class Hop:
    """A request's passage through one deployment. Times are Unix times."""

    def __init__(self, request_id: str, endpoint: str, version: str, is_traced: bool) -> None:
        self.request_id, self.endpoint, self.version = request_id, endpoint, version
        self.is_traced, self.ticket = is_traced, next(_tickets)
        self.started, self.ended, self.waited = time.time(), 0.0, 0.0
        self.status, self.error_code = 0, ""
        self.build, self.batch_size = "", 0
        self.spans: list[Span] = []
        self.steps: list[Hop] = []  # The hops through a pipeline's separate steps.
        self.captured: Captured | None = None
        self.on_end: Callable[[Hop], object] | None = None
        _by_ticket[self.ticket] = self

    @staticmethod
    def with_ticket(ticket: int) -> "Hop | None":
        return _by_ticket.get(ticket)

    def follow(self, request: Request, endpoint: str, version: str) -> "Hop":
        step = Hop(self.request_id, endpoint, version, self.is_traced)
        if self.is_traced:
            self.steps.append(step)
        return step

    def note(self) -> Note:
        return (
            self.request_id,
            self.ticket,
            self.is_traced,
            bool(self.captured and self.captured.inputs is None),
        )

    def on_findings(self, findings: Mapping[str, Any], position: int, build: str) -> None:
        self.build, self.batch_size, self.spans = build, findings["size"], findings["spans"]
        if self.captured and position in findings["inputs"]:
            self.captured.inputs = findings["inputs"][position]

    def on_piece(self, piece: Result) -> None:
        if (captured := self.captured) and not self.ended:
            captured.reply_type = captured.reply_type or header(piece.headers, b"content-type")
            captured.is_cut_short |= len(captured.reply) > _MAX_STREAMED_BYTES
            if not captured.is_cut_short:
                captured.reply += piece.body

    def end(self, outcome: Result | HaizenError, waited: float) -> None:
        """Records the outcome. Any later call is ignored."""
        if self.ended:
            return
        if isinstance(outcome, Result):
            self.on_piece(outcome)
        else:
            self.error_code = outcome.code
        self.ended, self.status = time.time(), outcome.status
        # A wait of 0 means that the request never left the queue.
        self.waited = waited or self.ended - self.started
        if self.on_end:
            self.on_end(self)
