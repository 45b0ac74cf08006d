"""Start a pipeline: its own worker, and a private deployment for each step that cannot share it."""

import asyncio
import contextlib
import dataclasses
import functools
import os
import shutil
import sys
from collections.abc import Awaitable, Callable, Sequence

import msgspec
from msgspec.structs import replace

from haizen.artifacts.kinds import PIPELINE
from haizen.core.model_spec import CompileOrder
from haizen.core.predictor import Launch
from haizen.core.settings import MAX_CONCURRENCY, Scaling
from haizen.host import child
from haizen.host.log import EndpointLog
from haizen.runtime.pipelines.graph import Graph, Node, check_nesting, naming
from haizen.server.pipelines.link import Child, open_link
from haizen.server.scheduler.deployment import Deployment
from haizen.server.scheduler.server import STEP_MARK, Server

# A separate step may get at least this many requests at once, so that its queue can form batches and ask
# for workers.
_LEAST_WIDTH = 16


class PipelineStart:
    """Starts one pipeline. The deployments of its steps share its version, and stop once it has drained."""

    def __init__(
        self,
        server: Server,
        order: CompileOrder,
        deployment: Deployment,
        needs_only_a_launch: Callable[[CompileOrder], Awaitable[bool]] | None = None,
        hidden: Sequence[str] = (),
    ) -> None:
        """A step for which `needs_only_a_launch` holds may share the pipeline's worker.

        No worker sees the variables that `hidden` names.
        """
        self._hidden: dict[str, str | None] = dict.fromkeys(hidden)
        self._server, self._order, self._deployment = server, order, deployment
        self._needs_only_a_launch = needs_only_a_launch
        self._owned = contextlib.AsyncExitStack()
        self._scratch = server.scratch.new_path()
        self._owned.push_async_callback(asyncio.to_thread, shutil.rmtree, self._scratch, True)
        self._children: dict[str, Child] = {}

    async def run(self, scaling: Scaling | None, graph: Graph | None = None) -> None:
        """Starts the pipeline, and stops all its steps if that fails. A platform may pass its own `graph`."""
        deployment, order = self._deployment, self._order
        check_nesting(deployment.name.count(STEP_MARK))
        async with self._owned:
            self._scratch.mkdir()
            planning = dataclasses.replace(order, output=str(self._scratch))
            graph = graph or await child.call_async(PIPELINE.prepare, planning, Graph, order.spec.env)
            with naming(graph.origin):
                nodes = [await self._prepared(node) for node in graph.nodes]
                fused = _sharing_a_worker(nodes)
                await self._start_children([node for node in nodes if node not in fused])
            if self._children:
                self._owned.callback((await open_link(self._scratch / "link", self._children)).close)
                EndpointLog(deployment.name).info(
                    f"steps with workers of their own: {', '.join(self._children)}"
                )
            launch = self._launch(replace(graph, nodes=tuple(nodes)), fused)
            on_report = functools.partial(self._server.metrics.count_steps, deployment.name)
            await self._server.start_workers(deployment, launch, scaling, on_report)
            if earlier := deployment.after_stopping:
                self._owned.push_async_callback(earlier)
            deployment.after_stopping = self._owned.pop_all().aclose

    def _order_of(self, node: Node) -> CompileOrder:
        own, whole = node.step.order(node.name), self._order
        return own.changed(refresh=own.spec.refresh or whole.spec.refresh, env=whole.spec.env | own.spec.env)

    async def _prepared(self, node: Node) -> Node:
        """Prepares one step. Steps are prepared one at a time, because compiling times each build."""
        if node.launch:
            return node
        with naming(f"step {node.name!r}"):
            order = self._order_of(node)
            if self._needs_only_a_launch and await self._needs_only_a_launch(order):
                return replace(node, launch=await self._server.prepare(order))
            await self._server.start(order, self._new_child(node), node.step.scaling())
            return node

    async def _start_children(self, nodes: list[Node]) -> None:
        async def start(node: Node, launch: Launch) -> None:
            launch = dataclasses.replace(launch, environment=launch.environment | self._hidden)
            with naming(f"step {node.name!r}"):
                await self._server.start_workers(self._new_child(node), launch, node.step.scaling())

        starting = [start(node, node.launch) for node in nodes if node.launch]
        for outcome in await asyncio.gather(*starting, return_exceptions=True):
            if outcome:
                raise outcome

    def _new_child(self, node: Node) -> Deployment:
        parent = self._deployment
        # A step's queue needs no bound, because the pipeline's lanes already limit what reaches it.
        limits = dataclasses.replace(parent.limits, queue_requests=sys.maxsize, queue_bytes=sys.maxsize)
        deployment = self._server.detached(f"{parent.name}{STEP_MARK}{node.name}", limits)
        deployment.pin_version(parent.version)
        if timeout := node.step.timeout or parent.own_timeout:
            deployment.take_timeout(timeout)
        self._owned.push_async_callback(self._server.discard, deployment)
        self._children[node.name] = Child(deployment, node.attempts)
        return deployment

    def _launch(self, graph: Graph, fused: list[Node]) -> Launch:
        code = [node.launch for node in fused if node.launch and node.launch.is_user_code]
        children = {
            node.name: (msgspec.to_builtins(each.deployment.described()), _width_of(node, each.deployment))
            for node in graph.nodes
            if (each := self._children.get(node.name))
        }
        arguments = {"name": self._order.name, "graph": msgspec.to_builtins(graph), "children": children}
        return Launch(
            graph.predictor,
            arguments | {"link": str(self._scratch / "link")},
            lanes=MAX_CONCURRENCY,
            is_user_code=bool(code or children),
            packages=code[0].packages if code else None,
            environment={**self._order.spec.env, **self._hidden},
            autotune=self._order.autotune,
        )


def _environment_of(node: Node) -> tuple[str | None, str] | None:
    """Returns the step's packages and import folders, or None if the step can share no worker."""
    launch = node.launch
    if launch is None or node.step.wants_its_own_workers:
        return None
    if not launch.is_user_code:
        return launch.packages, ""
    return (
        (launch.packages, os.pathsep.join((node.code_folder, *node.import_paths)))
        if node.code_folder
        else None
    )


def _sharing_a_worker(nodes: list[Node]) -> list[Node]:
    """Returns the steps that run in the pipeline's own worker, which must all have one environment.

    Two folders may each have a utils.py, and a build was checked only with the server's own packages.
    """
    environments = [_environment_of(node) for node in nodes]
    of_code = [each for each in environments if each and each[1]]
    packages, folder = max(of_code, key=of_code.count, default=(None, ""))
    return [
        node
        for node, each in zip(nodes, environments, strict=True)
        if each in ((packages, folder), (packages, ""))
    ]


def _width_of(node: Node, deployment: Deployment) -> int:
    description, scaling = deployment.described(), node.step.scaling()
    workers = scaling.max_workers if scaling else len(deployment.pool.slots)
    return max(2 * description.max_batch * (description.lanes or 1) * workers, _LEAST_WIDTH)
