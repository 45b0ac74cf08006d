"""Let an endpoint answer while its first model is compiled.

Until its first version is warm, an endpoint has a deployment that only refuses requests, and the reconciler
drains that one when the traffic moves. An `EarlyDeployment` takes its place, and so ends in the same way.
"""

import contextlib
import contextvars
from collections.abc import Iterator, Mapping
from pathlib import Path

from haizen.artifacts.kinds import MODEL, kind_for
from haizen.core.model_spec import CompileOrder
from haizen.core.predictor import Launch
from haizen.host import cpu
from haizen.host.progress import EARLY_APPROVED, EARLY_WRITTEN, Progress, listening, report
from haizen.host.turns import EARLY_FOLDER
from haizen.server.control.records import Records
from haizen.server.scheduler.deployment import Deployment
from haizen.server.scheduler.early import EarlyDeployment
from haizen.server.scheduler.local_process import LocalProcess
from haizen.server.scheduler.server import Server
from haizen.server.scheduler.worker import Worker


@contextlib.contextmanager
def answering_early(records: Records, order: CompileOrder) -> Iterator[Mapping[str, str]]:
    """Yields the variables for the order's compile. The block must go on until the version is committed."""
    server, name = records.server, order.name
    if not (placeholder := _placeholder_for(records, order)):
        yield {}
        return
    early = server.detached_as(EarlyDeployment, name)
    if order.spec.timeout:
        early.take_timeout(order.spec.timeout)
    if last_number := records.get_or_new(name).last_number:
        early.pin_version(str(last_number + 1))
    folder, outer = records.snapshots.reserve(), contextvars.copy_context()

    def on_progress(progress: Progress) -> None:
        if progress == EARLY_WRITTEN:
            _offer(server, early, order, folder)
        elif progress == EARLY_APPROVED:
            early.open()
        else:
            if progress.step == "starting":
                early.close_if_unused()
            outer.run(report, progress)

    async def release_the_folder() -> None:
        records.snapshots.release([folder.name])

    early.after_stopping = release_the_folder
    _swap(server, placeholder, early)
    try:
        with listening(on_progress):
            yield {EARLY_FOLDER: str(folder)}
    finally:
        if not early.is_retired and not server.is_stopping:
            _swap(server, early, server.detached(name))
    if endpoint := server.endpoints.get(name):  # Clients saw one version, so its counts go on.
        endpoint.deployment.requests += early.requests
        endpoint.deployment.errors += early.errors


def _placeholder_for(records: Records, order: CompileOrder) -> Deployment | None:
    """Returns the deployment to replace, or None if the model must wait for its chosen build.

    A memory budget has no room set aside for a second worker, and a cluster's front runs no model.
    """
    server, endpoint = records.server, records.server.endpoints.get(order.name)
    is_first = endpoint and not endpoint.deployment.description and order.name not in records.current
    is_safe = server.placement.is_local and not server.limits.memory_bytes and kind_for(order) is MODEL
    return endpoint.deployment if endpoint and is_first and is_safe else None


def _swap(server: Server, old: Deployment, new: Deployment) -> None:
    server.attach(new)
    server.in_the_background(server.remove(old))


def _offer(server: Server, early: EarlyDeployment, order: CompileOrder, folder: Path) -> None:
    """The worker gets no autotuning settings, since only the chosen build should learn from traffic."""
    launch = Launch("early-bundle", {"folder": str(folder)}, cpu.cores(), environment={**order.spec.env})
    launch, on_line = server.fitted(early, launch), server.lines_of(early)
    early.offer(
        lambda: Worker(LocalProcess(launch, early.limits, server.config.niceness), on_line, lambda _: None)
    )
