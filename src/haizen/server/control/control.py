"""All that a server stores and manages, for haizen's own API and for the platforms'."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

from haizen.artifacts.kinds import default_name
from haizen.core.errors import BadInput
from haizen.core.specs import BatchOptions, NewJob
from haizen.server.control.rollouts import Rollouts
from haizen.server.jobs.manager import Jobs
from haizen.server.models.artifact_store import ArtifactStore
from haizen.server.models.loader import Models
from haizen.server.scheduler.server import Server
from haizen.server.state.base import SnapshotIsGone, State
from haizen.server.state.keys import Keys
from haizen.server.state.records import JobRecord, Labels, Snapshot

Q = TypeVar("Q")
T = TypeVar("T")
Lookup = Callable[[Q], Awaitable[T]]


class Control:
    def __init__(self, server: Server, store: State, keys: Keys, models: Models) -> None:
        self.server, self.store, self.keys, self.models = server, store, keys, models
        self._artifact_store, self.jobs = self._parts()
        self.rollouts = Rollouts(server, store, self._artifact_store, models)
        # For a platform's changes that were accepted and are not finished. Each is called once the state is
        # ours, and again and again if other fronts share it.
        self.resumers: list[Callable[[], None]] = []

    def _parts(self) -> tuple[ArtifactStore, Jobs]:
        artifact_store = ArtifactStore(self.store, self.models)
        return artifact_store, Jobs(self.server, self.store, artifact_store, self.models)

    def take_over(self) -> Awaitable[None]:
        """Takes the stored state at once. The result is done when its endpoints have started."""
        self.store.claim()
        names = self.rollouts.read()
        self.jobs.read()
        self._artifact_store.release()

        async def restore() -> None:
            for name in names:
                await self._restore(name)
            self._resume()

        return self.server.in_the_background(restore())

    async def _restore(self, name: str) -> None:
        await self.rollouts.restore(name)

    def _resume(self) -> None:
        self.jobs.go_on()
        for resume in self.resumers:
            resume()

    def own_the_state(self) -> None:
        """A server that only runs its command line leaves the state to others, until it is asked for more."""
        if not self.store.is_claimed:
            self.take_over()

    def change(self, work: Callable[[], Awaitable[T]]) -> Awaitable[T]:
        """It goes on to its end even if the caller leaves."""

        async def run() -> T:
            await self.store.refresh()
            return await work()

        self.own_the_state()
        return self.server.to_its_end(run())

    def looking_up(self, read: Lookup[Q, T]) -> Lookup[Q, T]:
        """For a handler that describes one stored thing, and changes nothing."""
        return read

    async def start_job(
        self, wish: NewJob, layout: str = "", labels: Labels | None = None, id_: str = ""
    ) -> JobRecord:
        if bool(wish.endpoint) == bool(wish.model):
            raise BadInput("a job needs either an endpoint or a model")
        if not wish.input or not wish.output:
            raise BadInput("a job needs an input and an output")
        options = BatchOptions(**{name: getattr(wish, name) for name in BatchOptions.__struct_fields__})
        if wish.model:
            wish.model.order("the job"), wish.model.scaling()
            name = default_name(wish.model.source)
            return await self.jobs.create(name, wish.model, options, layout, labels, id_)
        try:
            return await self.jobs.create(*await self._model_of(wish), options, layout, labels, id_)
        except SnapshotIsGone:  # That of a command line's model lasts only as long as some job needs it.
            self.rollouts.adoptions.pending.pop(wish.endpoint, None)
            return await self.jobs.create(*await self._model_of(wish), options, layout, labels, id_)

    async def _model_of(self, wish: NewJob) -> tuple[str, Snapshot]:
        await self.rollouts.adopt(wish.endpoint)
        record = self.rollouts.record(wish.endpoint)
        if not wish.version and not record.traffic.serving:
            raise BadInput(f"{record.name} has no version that serves")
        weights = record.traffic.weights
        version = record.version(wish.version or str(max(weights, key=weights.__getitem__)))
        return record.name, version.model
