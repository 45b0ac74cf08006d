"""SageMaker's Batch Transform jobs are haizen's jobs."""

from msgspec.structs import replace

from haizen.core import strict
from haizen.core.model_spec import ModelSpec
from haizen.core.specs import NewJob
from haizen.platforms.sagemaker.front.aws import Invalid, NoSuchResource, arn
from haizen.platforms.sagemaker.front.definitions import Definitions, Json, name_in, page_of
from haizen.platforms.sagemaker.messages import TRANSFORM_LABEL, Transform
from haizen.server.control.control import Control
from haizen.server.state.records import JobRecord

_LAYOUT = "sagemaker"
_STATUSES = {"succeeded": "Completed", "failed": "Failed", "cancelled": "Stopped"}
_NO_PROCESSING = {"InputFilter": "$", "OutputFilter": "$", "JoinSource": "None"}


class Transforms:
    def __init__(self, control: Control, definitions: Definitions) -> None:
        self._control, self._jobs, self._definitions = control, control.jobs, definitions

    def _record(self, given: Json) -> JobRecord:
        job = self._jobs.records.get(name := name_in(given, "TransformJobName"))
        if not job or job.layout != _LAYOUT:
            raise NoSuchResource(f"Could not find requested job with name {name}")
        return job

    async def create(self, given: Json) -> Json:
        name, job = name_in(given, "TransformJobName"), strict.convert(given, Transform, ignores_others=True)
        if name in self._jobs.records:
            raise Invalid(f"Job name must be unique, and there is already a job named {name}")
        if not job.data_processing.items() <= _NO_PROCESSING.items():
            raise Invalid("DataProcessing, which filters and joins records, is not supported")
        spec = self._definitions.spec(job.model_name)
        spec = replace(spec, env={**spec.env, **job.environment, "SAGEMAKER_BATCH": "true"})
        requested = NewJob(
            model=strict.convert(strict.plain(spec), ModelSpec),
            input=job.transform_input.data_source.s3_data_source.s3_uri,
            output=job.transform_output.s3_output_path,
        )
        await self._control.start_job(requested, _LAYOUT, {TRANSFORM_LABEL: given}, name)
        return {"TransformJobArn": arn("transform-job", name)}

    async def describe(self, given: Json) -> Json:
        return _described(self._record(given))

    async def list(self, given: Json) -> Json:
        described = [_described(job) for job in self._jobs.records.values() if job.layout == _LAYOUT]
        return page_of(given, "TransformJob", "TransformJobSummaries", described)

    async def stop(self, given: Json) -> Json:
        await self._jobs.cancel(self._record(given).id)
        return {}


def _described(job: JobRecord) -> Json:
    described: Json = job.labels[TRANSFORM_LABEL] | {
        "TransformJobArn": arn("transform-job", job.id),
        "TransformJobStatus": _STATUSES.get(job.state, "InProgress"),
        "CreationTime": job.created,
        "TransformStartTime": job.created,
    }
    described |= {"TransformEndTime": job.ended} if job.ended else {}
    return described | ({"FailureReason": job.error} if job.error else {})
