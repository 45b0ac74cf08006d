"""What the page shows to whoever may predict. These routes serve the page alone, and may change with it."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgspec

from haizen.core.errors import NotFound
from haizen.core.messages import JSON_TYPE, Result, error_result
from haizen.core.predictor import Report
from haizen.core.version import __version__
from haizen.server.control.records import Records
from haizen.server.control.views import View, public_view
from haizen.server.scheduler.server import Server
from haizen.server.state.keys import SCOPE
from haizen.server.transport.bodies import BodyReader
from haizen.server.transport.calls import HttpCall, Routes
from haizen.server.transport.routing import Route

_FOLDERS = re.compile(r"(?<![\w.])/(?:[^\s/]+/)+")
_SCHEMAS = "parameters", "required", "components", "documentation"
_MEASURES = "outcome", "agreed", "judged", "latency_ms", "per_second", "layout"


@dataclass(frozen=True)
class Managed:
    """What a server with a management API tells the page."""

    records: Records
    needs_key: Callable[[], bool]  # This returns whether predictions need a key.
    has_jobs: bool = True  # Whether the API has jobs and devices.
    manages_without_a_key: bool = False


def data_routes(server: Server, managed: Managed | None) -> list[Route]:
    async def state(call: HttpCall) -> Result:
        records = managed.records if managed else None
        return _reply(
            haizen=__version__,
            has_management=managed is not None,
            has_jobs=bool(managed and managed.has_jobs),
            manages_without_a_key=bool(managed and managed.manages_without_a_key),
            needs_key=managed.needs_key() if managed else None,
            has_metrics=SCOPE.get() is None,
            endpoints=[public_view(endpoint, records) for _, endpoint in sorted(server.visible().items())],
        )

    async def model(call: HttpCall) -> Result:
        given = call.parameters
        endpoint = server.endpoint(given.get("endpoint"))
        deployment = endpoint.version(given["version"]) if "version" in given else endpoint.deployment
        if deployment is None:
            raise NotFound(f"{endpoint.name} runs no version {given['version'][:40]!r}")
        description = deployment.described()
        return _reply(
            version=deployment.version,
            build=description.build,
            signature=description.signatures[0],
            schemas={name: description.schemas[name] for name in _SCHEMAS if name in description.schemas},
            reports=list(map(_report_view, description.reports)),
        )

    route = Routes(BodyReader(server.limits), error_result)
    return [route("GET", "/console/state", state), route("GET", "/console/model", model)]


def _reply(**fields: Any) -> Result:
    return Result(200, [JSON_TYPE, (b"cache-control", b"no-store")], msgspec.json.encode(fields) + b"\n")


def _report_view(report: Report) -> View:
    plan = report.plan
    return {
        "subject": report.subject,
        "state": _without_folders(report.state),
        "agreement": report.agreement,
        "min_agreement": report.min_agreement,
        "machine": plan and {name: plan["machine"][name] for name in ("cpu", "cores")},
        "candidates": list(map(_candidate_view, plan["candidates"])) if plan else [],
        "notes": list(map(_without_folders, plan["notes"])) if plan else [],
    }


def _candidate_view(candidate: dict[str, Any]) -> View:
    build = {name: candidate["build"][name] for name in ("engine", "precision")}
    build["variant"] = candidate["build"].get("variant", "")
    build |= {"guard": candidate["build"].get("guard"), "moves": candidate.get("moves")}
    reason = _without_folders(candidate["reason"])
    return (
        build
        | {name: candidate[name] for name in _MEASURES}
        | {"reason": reason, "is_harmless": candidate.get("is_harmless", False)}
    )


def _without_folders(text: str) -> str:
    """Hides folders, because an engine's error may quote a path, and only a key that manages may see one."""
    return _FOLDERS.sub(".../", text)
