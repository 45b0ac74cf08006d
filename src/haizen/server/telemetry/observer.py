"""Hands each request's trail to the access log, the tracer and the capture. A process has one or none."""

import asyncio
import time
from typing import TYPE_CHECKING

from haizen.core.errors import NotReady
from haizen.core.messages import Headers, Request
from haizen.core.redaction import text_without_keys
from haizen.host.json_log import JsonLog
from haizen.server.telemetry.capture import Capture
from haizen.server.telemetry.request_trace import FOLLOWER, Captured, Leg, Trail

if TYPE_CHECKING:
    from haizen.server.telemetry.otel import Tracer

_ONLY_READ = ("GET", "HEAD", "OPTIONS")
_MAX_PATH = 500


class Observer:
    def __init__(self, log: JsonLog | None, tracer: "Tracer | None", capture: Capture | None) -> None:
        self._log, self._tracer, self._capture = log, tracer, capture

    def begin(self, protocol: str, method: str, path: str, headers: Headers) -> Trail:
        """Whatever the present task submits from now on is part of it."""
        trail = Trail(protocol, method, text_without_keys(path)[:_MAX_PATH], headers, self._new_leg)
        FOLLOWER.set(trail)
        return trail

    def _new_leg(self, trail: Trail, request: Request, endpoint: str, version: str) -> Leg | None:
        if self._tracer and trail.span is None:
            trail.span = self._tracer.begin(trail)
        is_traced = trail.span is not None and trail.span.is_recording()
        is_captured = self._capture and trail.method not in _ONLY_READ and self._capture.wants_one()
        if not (self._log or is_traced or is_captured):
            return None
        leg = Leg(trail.request_id, endpoint, version, is_traced)
        if is_captured:
            leg.captured = trail.as_sent() if trail.as_sent else Captured(request.body)
        if is_traced or is_captured:
            # After the reply, which is already waiting for its turn.
            leg.on_end = lambda leg: asyncio.get_running_loop().call_soon(self._keep, trail, leg)
        return leg

    def _keep(self, trail: Trail, leg: Leg) -> None:
        if self._tracer and leg.is_traced:
            self._tracer.add(trail, leg)
        if self._capture and leg.captured:
            self._capture.add(trail, leg, leg.captured)

    def end(self, trail: Trail) -> None:
        trail.is_over, ended = True, time.time()
        # Health checks and scrapes would drown the traces.
        is_routine = trail.method in _ONLY_READ or trail.path.startswith("/grpc.")
        if self._tracer and (trail.span is not None or not is_routine):
            if trail.span is None:
                trail.span = self._tracer.begin(trail)
            self._tracer.end(trail, ended)
        if self._log:
            is_not_ready_yet = is_routine and trail.status == NotReady.status
            self._log.write(
                "error" if trail.has_failed and not is_not_ready_yet else "info",
                "access",
                f"{trail.method} {trail.path} {trail.grpc_status or trail.status}",
                request_id=trail.request_id,
                trace_id=trail.trace_id,
                protocol=trail.protocol,
                method=trail.method,
                path=trail.path,
                status=trail.status,
                grpc_status=trail.grpc_status,
                duration_ms=round((ended - trail.started) * 1000, 3),
                endpoint=trail.endpoint,
                version=trail.version,
                client=trail.client,
            )


_observer: Observer | None = None


def observer() -> Observer | None:
    return _observer


def observe_with(new: Observer) -> None:
    """Before any port opens."""
    global _observer
    _observer = new
