"""Endpoints and jobs as /api/v1 and the console show them."""

from typing import Any

import msgspec

from haizen.core.redaction import shown_source, text_without_url_secrets
from haizen.core.settings import MB
from haizen.server.control.deploys import Deploy
from haizen.server.control.records import Records
from haizen.server.scheduler.deployment import Deployment
from haizen.server.scheduler.early import EarlyDeployment
from haizen.server.scheduler.endpoint import Endpoint
from haizen.server.state.records import EndpointRecord, JobRecord, VersionRecord

View = dict[str, Any]
_PUBLIC = "state", "build", "workers"


def endpoint_names(records: Records) -> list[str]:
    """Also includes the names that have only a deploy under way, or a failed one."""
    return sorted({*records.names(), *records.reconciler.deploys.names()})


def endpoint_view(records: Records, name: str) -> View:
    live, deploys = records.server.endpoints.get(name), records.reconciler.deploys.of(name)
    if not deploys and not records.exists(name):
        raise records.unknown(name)
    record = records.current.get(name) or EndpointRecord(name)
    traffic, report = record.traffic, live.mirror.report() if live and live.mirror else {}
    idle = "empty" if not deploys else "failed" if all(each.error for each in deploys) else "preparing"
    return {
        "name": name,
        "state": live.deployment.state if live else idle,
        "early": _liveness(live.deployment) if live and _answers_early(live) else None,
        "versions": [_version_view(records, record, each) for each in record.versions],
        "deploys": [
            {"source": shown_source(each.source), "error": text_without_url_secrets(each.error)}
            | _steps(each)
            for each in deploys
        ],
        "sticky": traffic.sticky,
        "shadow": traffic.shadow and msgspec.to_builtins(traffic.shadow) | report,
        "canary": msgspec.to_builtins(traffic.canary),
        "note": text_without_url_secrets(record.note),
    }


def _answers_early(endpoint: Endpoint) -> bool:
    return isinstance(endpoint.deployment, EarlyDeployment) and endpoint.deployment.takes_requests


def _steps(deploy: Deploy) -> View:
    """A failed deploy keeps the step at which it failed."""
    progress = deploy.progress
    return {
        "state": "failed" if deploy.error else "preparing",
        "started": deploy.started,
        "step": progress.step,
        "subject": text_without_url_secrets(progress.subject),
        "done": progress.done,
        "total": progress.total,
    }


def _version_view(records: Records, record: EndpointRecord, version: VersionRecord) -> View:
    view = {
        "version": version.number,
        "alias": version.alias,
        "source": shown_source(version.model.spec.source),
        "created": version.created,
        "weight": record.traffic.weights.get(version.number, 0),
    }
    if deployment := records.reconciler.deployment(record.name, version):
        return view | _liveness(deployment)
    is_due, failure = (
        version.number in record.traffic.running,
        records.reconciler.failures.get(version.model.id),
    )
    state = ("failed" if failure else "preparing") if is_due else "stopped"
    return (
        view
        | {"state": state, "build": "", "workers": 0, "requests": 0, "errors": 0}
        | ({"error": text_without_url_secrets(failure or "")} if state == "failed" else {})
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


def public_view(endpoint: Endpoint, records: Records | None) -> View:
    """Shows what runs to anyone who may predict, and so leaves out sources, files, errors and counts."""
    record = records.current.get(endpoint.name) if records else None
    numbers = {each: each.number for each in endpoint.deployments}
    for version in record.versions if records and record else ():
        if records and (deployment := records.reconciler.deployment(endpoint.name, version)):
            numbers[deployment] = version.number
    description = endpoint.deployment.description
    signature = description.signatures[0] if description else None
    weights = record.traffic.weights if record else {}
    return {
        "name": endpoint.name,
        "state": endpoint.deployment.state,
        "answers_early": _answers_early(endpoint),
        "version": endpoint.deployment.version,
        "takes": signature and signature.takes,
        "gives": signature and signature.gives,
        "deploys": [
            _steps(each) | ({} if each.progress.step == "compiling" else {"subject": ""})
            for each in (records.reconciler.deploys.of(endpoint.name) if records else ())
        ],
        "versions": [
            {
                "version": each.version,
                "number": numbers[each],
                "weight": weights.get(numbers[each], 0) if record else 100 * (each is endpoint.deployment),
                "is_shadow": bool(endpoint.mirror and endpoint.mirror.candidate is each),
                **{name: value for name, value in _liveness(each).items() if name in _PUBLIC},
            }
            for each in sorted(endpoint.deployments, key=numbers.__getitem__)
        ],
    }


def job_view(job: JobRecord) -> View:
    names = "id", "name", "state", "done", "failed", "total", "notices", "created", "ended"
    texts = {"error": job.error, "input": job.options.input, "output": job.options.output}
    return {name: getattr(job, name) for name in names} | {
        name: text_without_url_secrets(text) for name, text in texts.items()
    }
