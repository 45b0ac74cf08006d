"""Endpoints and jobs as /api/v1 and the console show them."""

from typing import Any

import msgspec

from haizen.core.redaction import text_without_url_secrets, without_secrets
from haizen.core.settings import MB
from haizen.server.control.rollouts import Rollouts
from haizen.server.scheduler.deployment import Deployment
from haizen.server.scheduler.endpoint import Endpoint
from haizen.server.state.records import EndpointRecord, JobRecord, VersionRecord

View = dict[str, Any]
_PUBLIC = "state", "build", "workers"


def shown(source: str) -> str:
    is_a_url = source.startswith(("http://", "https://"))
    return without_secrets(source) if is_a_url else text_without_url_secrets(source)


def endpoint_view(rollouts: Rollouts, name: str, source: str = "") -> View:
    """`source` is for an endpoint that has no record, since the command line names it."""
    live = rollouts.server.endpoints.get(name)
    view: View = {"name": name, "state": live.deployment.state if live else "empty"}
    if live and name not in rollouts.records:
        versions = [
            {"version": each.number, "alias": "", "source": shown(source), "created": None}
            | {"weight": 100 * (each is live.deployment), **_liveness(each)}
            for each in live.deployments
        ]
        return view | {"versions": versions, "sticky": "", "shadow": None, "canary": None, "note": ""}
    record = rollouts.record(name)
    traffic, report = record.traffic, live.mirror.report() if live and live.mirror else {}
    return view | {
        "versions": [_version_view(rollouts, record, each) for each in record.versions],
        "sticky": traffic.sticky,
        "shadow": traffic.shadow and msgspec.to_builtins(traffic.shadow) | report,
        "canary": msgspec.to_builtins(traffic.canary),
        "note": text_without_url_secrets(record.note),
    }


def _version_view(rollouts: Rollouts, record: EndpointRecord, version: VersionRecord) -> View:
    view = {
        "version": version.number,
        "alias": version.alias,
        "source": shown(version.model.spec.source),
        "created": version.created,
        "weight": record.traffic.weights.get(version.number, 0),
    }
    if deployment := rollouts.deployment(record.name, version.number):
        return view | _liveness(deployment)
    is_due, failure = version.number in record.traffic.running, rollouts.failures.get(version.model.id)
    state = ("failed" if failure else "preparing") if is_due else "stopped"
    return (
        view
        | {"state": state, "build": "", "workers": 0, "requests": 0, "errors": 0}
        | ({"error": failure} if state == "failed" else {})
    )


def _liveness(deployment: Deployment) -> View:
    view = {
        "state": deployment.state,
        "build": deployment.description.build if deployment.description else "",
        "workers": len(deployment.pool.ready),
        "requests": deployment.requests,
        "errors": deployment.errors,
    }
    if deployment.reservation:
        eviction_group = deployment.reservation.eviction_group
        view |= {"memory_mb": round(eviction_group.size / MB), "pinned": eviction_group.is_pinned}
    return view


def public_view(endpoint: Endpoint, record: EndpointRecord | None) -> View:
    """For whoever may call it: what runs, with no source and no count."""
    description = endpoint.deployment.description
    signature = description.signatures[0] if description else None
    weights = record.traffic.weights if record else {}
    return {
        "name": endpoint.name,
        "state": endpoint.deployment.state,
        "version": endpoint.deployment.version,
        "takes": signature and signature.takes,
        "gives": signature and signature.gives,
        "versions": [
            {
                "version": each.version,
                "number": each.number,
                "weight": weights.get(each.number, 0) if record else 100 * (each is endpoint.deployment),
                "is_shadow": bool(endpoint.mirror and endpoint.mirror.candidate is each),
                **{name: value for name, value in _liveness(each).items() if name in _PUBLIC},
            }
            for each in sorted(endpoint.deployments, key=lambda each: each.number)
        ],
    }


def job_view(job: JobRecord) -> View:
    names = "id", "name", "state", "done", "failed", "total", "notices", "created", "ended"
    texts = {"error": job.error, "input": job.options.input, "output": job.options.output}
    return {name: getattr(job, name) for name in names} | {
        name: text_without_url_secrets(text) for name, text in texts.items()
    }
