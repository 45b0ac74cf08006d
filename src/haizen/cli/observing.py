"""The flags for traces, logs and capture."""

import argparse
import atexit
import os
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from haizen.cli.flags import number, percent
from haizen.core.errors import MissingExtra, SetupError
from haizen.core.settings import MB

if TYPE_CHECKING:
    from haizen.server.telemetry.capture import Capture
    from haizen.server.telemetry.otel import Tracer

_CAPTURE_PERCENT, _CAPTURE_MB = 10, 1000


def add_observing_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("observability").add_argument
    add(
        "--log-format",
        choices=("text", "json"),
        help="json also logs each request (default: HAIZEN_LOG_FORMAT, or text)",
    )
    add(
        "--otlp-endpoint",
        metavar="URL",
        help="send traces to this OTLP/HTTP collector (default: OTEL_EXPORTER_OTLP_ENDPOINT, or none)",
    )
    add("--capture", metavar="FOLDER", help="keep a share of requests and replies here")
    add("--capture-percent", type=percent, metavar="N", help=f"that share (default: {_CAPTURE_PERCENT})")
    add(
        "--capture-max-mb",
        type=number(float, 0.01),
        metavar="N",
        help=f"their size, past which the oldest are deleted (default: {_CAPTURE_MB})",
    )


def start_observing(arguments: argparse.Namespace) -> None:
    """Sets up logs, traces and capture before the front runs. `haizen torchserve` forks after this call."""
    from haizen.host.json_log import json_log, log_json_from_now_on
    from haizen.server.telemetry.observer import Observer, observe_with

    log_format = arguments.log_format or os.environ.get("HAIZEN_LOG_FORMAT") or "text"
    if log_format not in ("text", "json"):
        raise SetupError(f"HAIZEN_LOG_FORMAT must be text or json; got {log_format!r}")
    if log_format == "json":
        log_json_from_now_on()
    tracer, capture = _tracer(arguments.otlp_endpoint), _capture(arguments)
    for each in (tracer, capture):
        if each:
            atexit.register(each.close)
    if json_log() or tracer or capture:
        observe_with(Observer(json_log(), tracer, capture))


def _capture(arguments: argparse.Namespace) -> "Capture | None":
    from haizen.server.telemetry.capture import Capture

    share, size = arguments.capture_percent, arguments.capture_max_mb
    if not arguments.capture:
        if share is not None or size is not None:
            raise SetupError("--capture-percent and --capture-max-mb are settings of --capture")
        return None
    folder = Path(arguments.capture).expanduser().absolute()
    return Capture(
        folder, (_CAPTURE_PERCENT if share is None else share) / 100, int((size or _CAPTURE_MB) * MB)
    )


def _tracer(flag: str | None) -> "Tracer | None":
    setting, url = ("--otlp-endpoint", flag) if flag else _variable("ENDPOINT")
    is_disabled = os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true"
    if not url or is_disabled or (not flag and os.environ.get("OTEL_TRACES_EXPORTER", "").strip() == "none"):
        return None
    if not _is_an_http_url(url):  # The message leaves out the URL, which may hold a password.
        raise SetupError(f"{setting} must be a collector's URL, such as http://localhost:4318")
    name, protocol = _variable("PROTOCOL")
    if not flag and protocol not in ("", "http/protobuf"):
        raise SetupError(
            f"{name} is {protocol!r}, and haizen sends traces as http/protobuf; give --otlp-endpoint the "
            "collector's HTTP port, usually 4318, or set OTEL_TRACES_EXPORTER=none"
        )
    try:
        from haizen.server.telemetry.otel import Tracer
    except ModuleNotFoundError:
        raise MissingExtra(f"{setting}, which turns on traces,", "otel") from None
    try:
        return Tracer(flag and flag.rstrip("/").removesuffix("/v1/traces") + "/v1/traces")
    except ValueError as error:
        raise SetupError(f"an OTEL_* variable cannot be used: {error}") from None


def _variable(ending: str) -> tuple[str, str]:
    """Returns the name and value of the OTLP variable for traces if it is set, or else of the general one."""
    own, general = f"OTEL_EXPORTER_OTLP_TRACES_{ending}", f"OTEL_EXPORTER_OTLP_{ending}"
    name = own if os.environ.get(own) else general
    return name, os.environ.get(name, "").strip()


def _is_an_http_url(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
