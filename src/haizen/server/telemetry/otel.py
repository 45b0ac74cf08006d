"""OpenTelemetry spans, made in the front from times that were noted. Workers never import the SDK."""

import logging
import os
import threading
from collections.abc import Sequence
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from haizen.core.version import __version__
from haizen.host.log import LogThrottle
from haizen.runtime.framing import STEP_SPAN, Span
from haizen.server.telemetry.request_trace import Hop, RequestTrace

_CONTEXT_HEADERS = (b"traceparent", b"tracestate")
_LAST_EXPORT_SECONDS = 2.0
# The SDK's own 2,048 would drop spans between two exports at a few hundred requests a second.
_QUEUED_SPANS = 16384


class Tracer:
    def __init__(self, url: str | None) -> None:
        """Without `url`, the OTEL_* variables name the collector. They always set the other options."""
        sdk_log = logging.getLogger("opentelemetry")
        sdk_log.addHandler(_Warnings(logging.WARNING))
        sdk_log.propagate = False
        own = Resource.create({"service.name": "haizen", "service.version": __version__})
        self._provider = TracerProvider(
            resource=own.merge(OTELResourceDetector().detect()), shutdown_on_exit=False
        )
        queued = None if "OTEL_BSP_MAX_QUEUE_SIZE" in os.environ else _QUEUED_SPANS
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(url), max_queue_size=queued))
        self._tracer = self._provider.get_tracer("haizen", __version__)
        self._propagator = TraceContextTextMapPropagator()

    def close(self) -> None:
        """Sends the remaining spans, but waits only briefly for a slow collector."""
        closing = threading.Thread(target=self._provider.shutdown, daemon=True)
        closing.start()
        closing.join(_LAST_EXPORT_SECONDS)

    def begin(self, request_trace: RequestTrace) -> trace.Span:
        carrier: dict[str, list[str]] = {}
        for key, value in request_trace.headers:
            if key in _CONTEXT_HEADERS:
                carrier.setdefault(key.decode(), []).append(value.decode("latin-1"))
        caller = self._propagator.extract(carrier, Context())
        name = request_trace.path.lstrip("/") if request_trace.protocol == "grpc" else request_trace.method
        span = self._tracer.start_span(
            name, caller, trace.SpanKind.SERVER, start_time=_ns(request_trace.started)
        )
        request_trace.trace_id = trace.format_trace_id(span.get_span_context().trace_id)
        return span

    def end(self, request_trace: RequestTrace, ended: float) -> None:
        span: trace.Span = request_trace.span
        if not span.is_recording():
            return
        attributes: dict[str, Any] = {
            "haizen.request_id": request_trace.request_id,
            "haizen.endpoint": request_trace.endpoint,
            "client.address": request_trace.client,
            "error.type": (request_trace.grpc_status or str(request_trace.status))
            if request_trace.has_failed
            else None,
        }
        if request_trace.protocol == "grpc":
            attributes["rpc.system.name"], attributes["rpc.method"] = "grpc", request_trace.path.lstrip("/")
            attributes["rpc.response.status_code"] = request_trace.grpc_status
        else:
            attributes["http.request.method"], attributes["http.route"] = (
                request_trace.method,
                request_trace.route,
            )
            attributes["url.scheme"], attributes["url.path"] = request_trace.protocol, request_trace.path
            attributes["http.response.status_code"] = request_trace.status
            span.update_name(
                f"{request_trace.method} {request_trace.route}"
                if request_trace.route
                else request_trace.method
            )
        span.set_attributes({name: value for name, value in attributes.items() if value is not None})
        _close(span, ended, request_trace.has_failed)

    def add(self, request_trace: RequestTrace, hop: Hop) -> None:
        self._add_hop(request_trace.span, hop, hop.ended)

    def _add_hop(self, parent: trace.Span, hop: Hop, at_the_latest: float) -> None:
        ended, has_failed = hop.ended or at_the_latest, hop.status >= 500
        attributes: dict[str, Any] = {
            "haizen.endpoint": hop.endpoint,
            "haizen.version": hop.version,
            "haizen.build": hop.build,
            "haizen.batch_size": hop.batch_size,
            "haizen.status": hop.status,
            "error.type": has_failed and (hop.error_code or str(hop.status)),
        }
        span = self._open(parent, f"predict {hop.endpoint}", hop.started)
        span.set_attributes({name: value for name, value in attributes.items() if value})
        _close(self._open(span, "queue", hop.started), hop.started + hop.waited, False)
        for step in self._add_spans(span, hop.spans, hop.steps):
            self._add_hop(span, step, ended)  # The pipeline's worker reported no span for this step.
        _close(span, ended, has_failed)

    def _add_spans(self, parent: trace.Span, spans: Sequence[Span], steps: list[Hop]) -> list[Hop]:
        """Adds spans, with each of `steps` under its own step's span. Returns the steps that have none."""
        for name, started, ended, has_failed, inner in spans:
            span = self._open(parent, name, started)
            steps = self._add_spans(span, inner, steps)
            own = [each for each in steps if _is_of(each, name) and each.started <= ended]
            for step in own:
                self._add_hop(span, step, ended)
            steps = [each for each in steps if each not in own]
            _close(span, ended, has_failed)
        return steps

    def _open(self, parent: trace.Span, name: str, started: float) -> trace.Span:
        return self._tracer.start_span(name, trace.set_span_in_context(parent), start_time=_ns(started))


def _is_of(step: Hop, span_name: str) -> bool:
    return span_name.startswith(STEP_SPAN) and step.endpoint.endswith(f"/{span_name[len(STEP_SPAN) :]}")


def _close(span: trace.Span, ended: float, has_failed: bool) -> None:
    if has_failed:  # The status has no message, because a message may quote the input.
        span.set_status(trace.StatusCode.ERROR)
    span.end(_ns(ended))


def _ns(seconds: float) -> int:
    return int(seconds * 1e9)


class _Warnings(logging.Handler):
    """Logs the OpenTelemetry SDK's warnings as the server's own."""

    _throttle = LogThrottle()

    def emit(self, record: logging.LogRecord) -> None:
        if record.name.startswith(("opentelemetry.exporter.otlp", "opentelemetry.sdk")):
            self._throttle.warn(f"traces: {record.getMessage()}")
        elif not record.name.startswith("opentelemetry.trace"):
            # That logger only warns about callers' bad headers.
            # The record's arguments are left out, since they may hold the collector's key.
            self._throttle.warn(f"traces: {record.msg}")
