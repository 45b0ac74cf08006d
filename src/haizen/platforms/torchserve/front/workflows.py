"""The registered workflows. Each is a pipeline with private models, which no API lists."""

import asyncio
import dataclasses
import shutil
from typing import Any, NamedTuple

import msgspec

from haizen.core.errors import SetupError
from haizen.core.model_spec import CompileOrder, ModelSpec
from haizen.core.settings import MODEL_NAME
from haizen.host import child
from haizen.platforms.torchserve import store
from haizen.platforms.torchserve.errors import Refusal
from haizen.platforms.torchserve.front.configuration import split_list
from haizen.platforms.torchserve.front.gate import no_such_workflow
from haizen.platforms.torchserve.front.model import hidden_variables
from haizen.platforms.torchserve.front.settings import Settings
from haizen.platforms.torchserve.messages import WORKFLOW_KEY, PlannedWorkflow, WorkflowOrder
from haizen.runtime.pipelines.graph import Graph
from haizen.server.pipelines.hosting import PipelineStart
from haizen.server.scheduler.deployment import Deployment
from haizen.server.scheduler.server import Server


class _Workflow(NamedTuple):
    deployment: Deployment
    described: dict[str, Any]
    scratch: str


class Workflows:
    def __init__(self, server: Server, settings: Settings) -> None:
        self._server, self._settings = server, settings
        self._registered: dict[str, _Workflow] = {}
        self._starting: set[str] = set()

    def deployment(self, name: str) -> Deployment:
        return self._find(name).deployment

    def describe(self, name: str) -> list[dict[str, Any]]:
        return [self._find(name).described]

    def listed(self) -> list[dict[str, str]]:
        every = (self._registered[name].described for name in sorted(self._registered))
        return [{key: each[key] for key in ("workflowName", "workflowUrl")} for each in every]

    def _find(self, name: str) -> _Workflow:
        if name not in self._registered:
            raise no_such_workflow(name)
        return self._registered[name]

    async def register(self, url: str, name: str) -> str:
        """Registers a workflow and returns its name. This completes even if the client disconnects."""
        if not url:
            raise Refusal(400, "BadRequest", "Parameter url is required.")
        if not self._settings.enable_model_api and ("/" in url or not self._settings.workflow_store):
            raise Refusal(
                403, "BadRequest", "Without --enable-model-api, url must name a file in the workflow store."
            )
        return await self._server.to_its_end(self._register(url, name))

    async def _register(self, url: str, name: str) -> str:
        scratch = str(self._server.scratch.new_path())
        try:
            planned = await self._planned(url, scratch)
            graph = msgspec.convert(planned.graph, Graph)
            about = graph.about[WORKFLOW_KEY]
            if not MODEL_NAME.fullmatch(name := name or about["workflowName"]):
                raise Refusal(400, "InvalidWorkflow", f"{name[:100]!r} cannot name a workflow")
            if planned.failure:
                raise self._failure(name, planned.failure)
            deployment = await self._started(name, graph)
        except BaseException:
            shutil.rmtree(scratch, ignore_errors=True)
            raise
        described = {"workflowName": name, "workflowUrl": store.shown(url)}
        self._registered[name] = _Workflow(deployment, described | about | described, scratch)
        return name

    async def _planned(self, url: str, scratch: str) -> PlannedWorkflow:
        settings = self._settings
        for_handlers = {
            "decodes_input": settings.decode_input_request,
            "limits_pixels": settings.limit_max_image_pixels,
        }
        order = WorkflowOrder(
            url,
            settings.workflow_store or settings.model_store,
            settings.model_store,
            scratch,
            tuple(split_list(settings.allowed_urls)) or None,
            {
                "server": for_handlers,
                "installs": settings.install_py_dep_per_model,
                "has_gpus": settings.number_of_gpu != 0,
            },
        )
        planned = await child.call_async("plan-workflow", order, PlannedWorkflow)
        if planned.refusal:
            raise Refusal(*planned.refusal)
        return planned

    def _failure(self, name: str, cause: str) -> Refusal:
        cause = self._server.scratch.renamed(cause, name)
        return Refusal(500, "Workflow", f"Workflow {name} has failed to register. Failures: [{cause}]")

    async def _started(self, name: str, graph: Graph) -> Deployment:
        if name in self._registered or name in self._starting:
            raise Refusal(409, "ConflictStatus", f"Workflow {name} is already registered.")
        server, settings, hidden = (
            self._server,
            self._settings,
            hidden_variables(self._settings.blacklist_env_vars),
        )
        limits = dataclasses.replace(
            server.limits,
            queue_requests=settings.job_queue_size,
            hang_timeout=settings.default_response_timeout,
            hang_setting="default_response_timeout",
            load_timeout=settings.default_startup_timeout,
        )
        self._starting.add(name)
        deployment = server.detached(name, limits)
        try:
            start = PipelineStart(
                server,
                CompileOrder(name, ModelSpec(source=graph.origin)),
                deployment,
                hidden=hidden,
            )
            await start.run(None, graph)
        except SetupError as error:
            await server.discard(deployment)
            raise self._failure(name, str(error)) from None
        finally:
            self._starting.remove(name)
        return deployment

    async def unregister(self, name: str) -> None:
        """Unregisters a workflow, after its accepted requests are answered."""
        workflow = self._find(name)
        del self._registered[name]

        async def end() -> None:
            await self._server.drain(workflow.deployment)
            await asyncio.to_thread(shutil.rmtree, workflow.scratch, True)

        await self._server.to_its_end(end())
