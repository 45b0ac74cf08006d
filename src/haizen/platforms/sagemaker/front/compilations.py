"""SageMaker Neo's compilation jobs: `haizen compile --target`, from one bucket to another."""

import asyncio
import time

from msgspec import Struct

from haizen.artifacts.kinds import default_name
from haizen.artifacts.objects import is_remote
from haizen.core import strict
from haizen.core.errors import HaizenError, SetupError
from haizen.core.model_spec import CompileOrder, ModelSpec
from haizen.core.targets import target_named
from haizen.host import child
from haizen.host.log import log
from haizen.platforms.sagemaker.front.aws import Invalid, NoSuchResource, ResourceInUse, arn
from haizen.platforms.sagemaker.front.definitions import Json, name_in, page_of
from haizen.server.control.control import Control
from haizen.server.control.durable_tasks import DurableTasks
from haizen.server.state.base import StateUnavailable

_KIND = "sagemaker-compilation"
_STATUS, _RUNNING = "CompilationJobStatus", "INPROGRESS"
_FRAMEWORKS = ("TENSORFLOW", "TFLITE", "KERAS", "MXNET", "ONNX", "PYTORCH")


class _Input(Struct, rename="pascal"):
    s3_uri: str
    framework: str
    data_input_config: str | None = None


class _Platform(Struct, rename="pascal"):
    os: str
    arch: str


class _Output(Struct, rename="pascal"):
    s3_output_location: str
    target_device: str = ""
    target_platform: _Platform | None = None


class _Stopping(Struct, rename="pascal"):
    max_runtime_in_seconds: int = 900


class _Job(Struct, rename="pascal"):
    input_config: _Input
    output_config: _Output
    stopping_condition: _Stopping | None = None

    def order(self) -> CompileOrder:
        given, device, platform = (
            self.input_config,
            self.output_config.target_device,
            self.output_config.target_platform,
        )
        if given.framework.upper() not in _FRAMEWORKS:
            raise Invalid(f"the framework {given.framework[:40]} is not one of: {', '.join(_FRAMEWORKS)}")
        if bool(device) == bool(platform):
            raise Invalid("OutputConfig needs either TargetDevice or TargetPlatform")
        if not is_remote(given.s3_uri) or not is_remote(self.output_config.s3_output_location):
            raise Invalid("S3Uri and S3OutputLocation must start with s3://")
        if given.data_input_config and not given.data_input_config.lstrip().startswith(("{", "[")):
            raise Invalid("""DataInputConfig must be JSON, such as {"data": [1, 3, 224, 224]}""")
        target, suffix = device, device
        if platform:
            suffix = f"{platform.os}_{platform.arch}"
            target = f"linux-{platform.arch}" if platform.os == "LINUX" else platform.os
        name = default_name(given.s3_uri)
        output = f"{self.output_config.s3_output_location.rstrip('/')}/{name}-{suffix}.tar.gz"
        spec = ModelSpec(source=given.s3_uri, input_shapes=given.data_input_config or None, refresh=True)
        return CompileOrder(name, spec, output, target=target_named(target).name)


class Compilations:
    def __init__(self, control: Control) -> None:
        self._control, self._store = control, control.store
        self._durable_tasks = DurableTasks(control, "compilation job", self._unfinished, self._run)
        self._store.watch(_KIND, self._on_another_fronts_change)

    def _unfinished(self) -> dict[str, Json]:
        return {name: job for name, job in self._store.all(_KIND, Json).items() if job[_STATUS] == _RUNNING}

    def _on_another_fronts_change(self, name: str) -> None:
        if name not in self._unfinished():
            self._durable_tasks.stop(name)

    async def _run(self, name: str, job: Json) -> None:
        requested = strict.convert(job, _Job, ignores_others=True)
        seconds = (requested.stopping_condition or _Stopping()).max_runtime_in_seconds
        try:
            order = requested.order()
            # The compiler times its builds, so only one may run at once.
            async with (
                self._control.server.compile_lock,
                asyncio.timeout(seconds),
            ):
                digest = await child.call_async("compile-for-neo", order, str)
        except TimeoutError:
            await self._end(name, job, "STOPPED", FailureReason=f"it ran past MaxRuntimeInSeconds, {seconds}")
        except HaizenError as error:
            await self._end(name, job, "FAILED", FailureReason=f"ClientError: {error}")
        else:
            artifacts, digests = {"S3ModelArtifacts": order.output}, {"ArtifactDigest": digest}
            await self._end(name, job, "COMPLETED", ModelArtifacts=artifacts, ModelDigests=digests)

    async def _end(self, name: str, job: Json, status: str, **outcome: object) -> None:
        times = dict.fromkeys(("CompilationEndTime", "LastModifiedTime"), time.time())
        ended = job | times | outcome | {_STATUS: status}
        try:
            await self._store.update(_KIND, name, Json, lambda newest: ended if newest == job else newest)
        except StateUnavailable:
            raise
        except HaizenError as error:
            log.warning(f"the compilation job {name} will run again at the next start: {error}")

    def _find(self, given: Json) -> tuple[str, Json]:
        job = self._store.get(_KIND, name := name_in(given, "CompilationJobName"), Json)
        if job is None:
            raise NoSuchResource(f"Could not find compilation job {name}")
        return name, job

    async def create(self, given: Json) -> Json:
        name = name_in(given, "CompilationJobName")
        try:
            strict.convert(given, _Job, ignores_others=True).order()
        except SetupError as error:
            raise Invalid(str(error)) from None
        times = dict.fromkeys(("CreationTime", "CompilationStartTime", "LastModifiedTime"), time.time())
        job = given | times | {"CompilationJobArn": arn("compilation-job", name), _STATUS: _RUNNING}
        if not await self._store.add(_KIND, name, job):
            raise ResourceInUse(f"there is already a compilation job named {name}")
        self._durable_tasks.start(name)
        return {"CompilationJobArn": job["CompilationJobArn"]}

    async def describe(self, given: Json) -> Json:
        return self._find(given)[1]

    async def list(self, given: Json) -> Json:
        jobs = list(self._store.all(_KIND, Json).values())
        return page_of(given, "CompilationJob", "CompilationJobSummaries", jobs)

    async def stop(self, given: Json) -> Json:
        name, job = self._find(given)
        if job[_STATUS] == _RUNNING:
            await self._end(name, job, "STOPPED")
            self._durable_tasks.stop(name)
        return {}

    async def delete(self, given: Json) -> Json:
        name, job = self._find(given)
        if job[_STATUS] == _RUNNING:
            raise Invalid(f"the compilation job {name} is running; stop it first")
        await self._store.remove(_KIND, name)
        return {}
