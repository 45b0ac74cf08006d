"""Hands each request's trace to the access log, the tracer and the capture. A process has at most one."""

import asyncio
import time
from typing import TYPE_CHECKING

from haizen.core.errors import NotReady
from haizen.core.messages import Headers, Request
from haizen.core.redaction import text_without_keys
from haizen.host.json_log import JsonLog
from haizen.server.telemetry.capture import Capture
from haizen.server.telemetry.request_trace import TRACE_CONTEXT, Captured, Hop, RequestTrace

if TYPE_CHECKING:
    from haizen.server.telemetry.otel import Tracer

_ONLY_READ = ("GET", "HEAD", "OPTIONS")
_MAX_PATH = 500


class Observer:
    def __init__(self, log: JsonLog | None, tracer: "Tracer | None", capture: Capture | None) -> None:
        self._log, self._tracer, self._capture = log, tracer, capture

    def begin(self, protocol: str, method: str, path: str, headers: Headers) -> RequestTrace:
        """Starts a request's trace, which includes whatever the current task submits from now on."""
        request_trace = RequestTrace(
            protocol, method, text_without_keys(path)[:_MAX_PATH], headers, self._new_hop
        )
        TRACE_CONTEXT.set(request_trace)
        return request_trace

    def _new_hop(
        self, request_trace: RequestTrace, request: Request, endpoint: str, version: str
    ) -> Hop | None:
        if self._tracer and request_trace.span is None:
            request_trace.span = self._tracer.begin(request_trace)
        is_traced = request_trace.span is not None and request_trace.span.is_recording()
        is_captured = self._capture and request_trace.method not in _ONLY_READ and self._capture.wants_one()
        if not (self._log or is_traced or is_captured):
            return None
        hop = Hop(request_trace.request_id, endpoint, version, is_traced)
        if is_captured:
            hop.captured = request_trace.as_sent() if request_trace.as_sent else Captured(request.body)
        if is_traced or is_captured:
            # `call_soon` puts this work after the sending of the reply, which is already scheduled.
            hop.on_end = lambda hop: asyncio.get_running_loop().call_soon(self._keep, request_trace, hop)
        return hop

    def _keep(self, request_trace: RequestTrace, hop: Hop) -> None:
        if self._tracer and hop.is_traced:
            self._tracer.add(request_trace, hop)
        if self._capture and hop.captured:
            self._capture.add(request_trace, hop, hop.captured)

    def end(self, request_trace: RequestTrace) -> None:
        request_trace.is_over, ended = True, time.time()
        # Health checks and scrapes would drown the traces.
        is_routine = request_trace.method in _ONLY_READ or request_trace.path.startswith("/grpc.")
        if self._tracer and (request_trace.span is not None or not is_routine):
            if request_trace.span is None:
                request_trace.span = self._tracer.begin(request_trace)
            self._tracer.end(request_trace, ended)
        if self._log:
            is_not_ready_yet = is_routine and request_trace.status == NotReady.status
            self._log.write(
                "error" if request_trace.has_failed and not is_not_ready_yet else "info",
                "access",
                f"{request_trace.method} {request_trace.path} "
                f"{request_trace.grpc_status or request_trace.status}",
                request_id=request_trace.request_id,
                trace_id=request_trace.trace_id,
                protocol=request_trace.protocol,
                method=request_trace.method,
                path=request_trace.path,
                status=request_trace.status,
                grpc_status=request_trace.grpc_status,
                duration_ms=round((ended - request_trace.started) * 1000, 3),
                endpoint=request_trace.endpoint,
                version=request_trace.version,
                client=request_trace.client,
            )


_observer: Observer | None = None


def observer() -> Observer | None:
    return _observer


def observe_with(new: Observer) -> None:
    """Sets the process's observer. Call it before any port opens."""
    global _observer
    _observer = new
