"""All that a server stores and manages, for haizen's own API and for the platforms'."""

from collections.abc import Awaitable, Callable, Container
from typing import TypeVar

from haizen.artifacts.kinds import default_name
from haizen.core.errors import BadInput
from haizen.core.settings import Scaling
from haizen.core.specs import BatchOptions, NewJob
from haizen.server.control.reconciler import Reconciler
from haizen.server.control.records import Records
from haizen.server.control.rollouts import StoredRollouts
from haizen.server.jobs.manager import Jobs
from haizen.server.models.artifact_store import ArtifactStore
from haizen.server.scheduler.server import Server
from haizen.server.state.base import State
from haizen.server.state.keys import Keys
from haizen.server.state.records import JobRecord, Labels, Snapshot

Q = TypeVar("Q")
T = TypeVar("T")
Lookup = Callable[[Q], Awaitable[T]]


class Control:
    def __init__(self, server: Server, store: State, keys: Keys, scaling: Scaling | None) -> None:
        """`scaling` is for the models that have none of their own."""
        self.server, self.store, self.keys = server, store, keys
        self._artifact_store, self.jobs = self._parts()
        reconciler = Reconciler(server, self._artifact_store, scaling)
        self.records = Records(server, self._artifact_store, reconciler, store)
        self.rollouts = StoredRollouts(self.records, self._artifact_store)
        # These callbacks resume a platform's unfinished changes. Each is called once this server has claimed
        # the state, and periodically if other fronts share the state.
        self.resumers: list[Callable[[], None]] = []

    def _parts(self) -> tuple[ArtifactStore, Jobs]:
        artifact_store = ArtifactStore(self.server, self.store)
        return artifact_store, Jobs(self.server, self.store, artifact_store)

    def take_over(self, essential: Container[str] | None = ()) -> Awaitable[None]:
        """Claims the stored state at once, and returns an awaitable that ends when its endpoints start.

        See `Records.restore` for `essential`.
        """
        self.store.claim()
        self.jobs.read()
        names = self.records.read()
        self._artifact_store.release()

        async def restore() -> None:
            for name in names:
                await self.records.restore(name, essential)
            self._resume()

        return self.server.in_the_background(restore())

    def _resume(self) -> None:
        self.jobs.go_on()
        for resume in self.resumers:
            resume()

    def own_the_state(self) -> None:
        """Claims the state on the first change, if the server has so far run only its command line."""
        if not self.store.is_claimed:
            self.take_over()

    def change(self, work: Callable[[], Awaitable[T]]) -> Awaitable[T]:
        """Runs `work` on the newest records, and to its end even if the caller leaves."""

        async def run() -> T:
            await self.store.refresh()
            return await work()

        self.own_the_state()
        return self.server.to_its_end(run())

    def looking_up(self, read: Lookup[Q, T]) -> Lookup[Q, T]:
        """Wraps a handler that only reads one stored thing. `SharedControl` makes it retry."""
        return read

    async def start_job(
        self, requested: NewJob, layout: str = "", labels: Labels | None = None, id_: str = ""
    ) -> JobRecord:
        if bool(requested.endpoint) == bool(requested.model):
            raise BadInput("a job needs either an endpoint or a model")
        if not requested.input or not requested.output:
            raise BadInput("a job needs an input and an output")
        options = BatchOptions(**{name: getattr(requested, name) for name in BatchOptions.__struct_fields__})
        if requested.model:
            requested.model.order("the job"), requested.model.scaling()
            name = default_name(requested.model.source)
            return await self.jobs.create(name, requested.model, options, layout, labels, id_)
        return await self.jobs.create(*await self._model_of(requested), options, layout, labels, id_)

    async def _model_of(self, requested: NewJob) -> tuple[str, Snapshot]:
        await self.rollouts.wait_for_its_source(requested.endpoint)
        record = self.records.get(requested.endpoint)
        if not requested.version and not record.traffic.serving:
            raise BadInput(f"{record.name} has no version that serves")
        weights = record.traffic.weights
        version = record.version(requested.version or str(max(weights, key=weights.__getitem__)))
        return record.name, version.model
