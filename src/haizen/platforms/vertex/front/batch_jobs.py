"""Vertex AI's BatchPredictionJobs are haizen's jobs."""

import re
import time
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from haizen.core import strict
from haizen.core.errors import BadInput, NotFound
from haizen.core.specs import NewJob
from haizen.platforms.vertex.common import with_integers
from haizen.platforms.vertex.front.lists import listed
from haizen.platforms.vertex.front.models import Models, spec_of
from haizen.platforms.vertex.front.resources import (
    FailedPrecondition,
    Json,
    Operations,
    new_id,
    parent_of,
    timestamp,
    typed,
)
from haizen.server.control.control import Control
from haizen.server.state.records import JobRecord
from haizen.server.transport.calls import HttpCall

_LAYOUT, _LABEL = "vertex", "vertex.job"


class _Source(Struct):
    uris: Annotated[list[str], Meta(min_length=1)]


class _Input(Struct, rename="camel"):
    instances_format: Literal["jsonl", "csv", "file-list"]
    gcs_source: _Source


class _Destination(Struct, rename="camel"):
    output_uri_prefix: str


class _Output(Struct, rename="camel"):
    gcs_destination: _Destination
    predictions_format: Literal["jsonl"] = "jsonl"


class _Instances(Struct, rename="camel"):
    instance_type: Literal["", "object", "array"] = ""
    key_field: str = ""
    included_fields: tuple[str, ...] = ()
    excluded_fields: tuple[str, ...] = ()


class _Job(Struct, rename="camel"):
    model: str
    input_config: _Input
    output_config: _Output
    model_parameters: dict[str, Any] | None = None
    instance_config: _Instances | None = None
    generate_explanation: Literal[False] = False


class BatchJobs:
    def __init__(self, control: Control, models: Models) -> None:
        self._control, self._jobs, self._models = control, control.jobs, models

    def _record(self, call: HttpCall) -> JobRecord:
        if (job := self._jobs.record(call.parts["id"])).layout != _LAYOUT:
            raise NotFound(f"there is no batch prediction job {job.id!r}")
        return job

    async def create(self, call: HttpCall) -> Json:
        body = await call.json(Json)
        given = strict.convert(body, _Job, ignores_others=True)
        await self._control.store.refresh()
        _, model = self._models.stored(given.model)
        shape, form = given.instance_config or _Instances(), given.input_config.instances_format
        if form != "jsonl" and (shape.key_field or shape.excluded_fields or shape.instance_type == "object"):
            raise BadInput("keyField, excludedFields and the instanceType object need the format jsonl")
        name = re.sub(r"[^\w.-]+", "_", model["displayName"])
        folder = f"prediction-{name}-{re.sub(r'[-:.]', '_', timestamp(time.time()))}"
        requested = NewJob(
            model=spec_of(model),
            input=given.input_config.gcs_source.uris[0],
            output=f"{given.output_config.gcs_destination.output_uri_prefix.rstrip('/')}/{folder}",
            parameters=with_integers(given.model_parameters or {}),
            columns=shape.included_fields if form == "csv" else (),
        )
        job = await self._control.change(
            lambda: self._control.start_job(
                requested, _LAYOUT, {_LABEL: body, "vertex.folder": str(Path.cwd())}, new_id()
            )
        )
        return _view(parent_of(call), job)

    async def get(self, call: HttpCall) -> Json:
        return _view(parent_of(call), self._record(call))

    async def list(self, call: HttpCall) -> Json:
        views = [_view(parent_of(call), job) for job in self._jobs.records.values() if job.layout == _LAYOUT]
        return listed(call.parameters, "batchPredictionJobs", views)

    async def cancel(self, call: HttpCall) -> Json:
        await self._jobs.cancel(self._record(call).id)
        return {}

    async def delete(self, call: HttpCall) -> Json:
        if not (job := self._record(call)).is_over:
            raise FailedPrecondition(f"the job is {job.state}; cancel it first")
        await self._jobs.delete(job.id)
        return Operations.finished(parent_of(call), typed("Empty", {}))


def _view(parent: str, job: JobRecord) -> Json:
    view: Json = job.labels[_LABEL] | {
        "name": f"{parent}/batchPredictionJobs/{job.id}",
        "state": f"JOB_STATE_{job.state.upper()}",
        "createTime": timestamp(job.created),
        "updateTime": timestamp(job.ended or job.created),
        "outputInfo": {"gcsOutputDirectory": job.options.output},
        "completionStats": {"successfulCount": str(job.done - job.failed), "failedCount": str(job.failed)},
    }
    view |= {"endTime": timestamp(job.ended)} if job.ended else {}
    return view | ({"error": {"code": 9, "message": job.error}} if job.error else {})
