"""One build of a graph, with a session for each shape bucket and each way of using the cores."""

import threading
from collections.abc import Callable, Sequence
from pathlib import Path

from haizen.core.tensors import Shapes, Tensors
from haizen.runtime.engines.base import Loader, Precision, Session

# A check receives a session, its bucket, and the input that is waiting for it. It must raise if the session
# is wrong, and return whether it was able to test the session.
SessionCheck = Callable[[Session, Shapes | None, Tensors | None], bool]
# How many threads beyond a worker's lanes are checked. Without a limit, a program that starts a thread for
# each call would pay for a check every time.
_MORE_THREADS_CHECKED = 16


class Runner:
    """Holds a build's sessions, and chooses one for each run.

    Under load, `lanes` runs go on at once with one thread each. With `wide`, a run that is alone uses all the
    cores.
    """

    def __init__(
        self,
        engine: Loader,
        graph: Path,
        precision: Precision,
        *,
        cores: int,
        lanes: int = 1,
        wide: bool = True,
        buckets: Sequence[Shapes] = (),
        check: SessionCheck | None = None,
    ) -> None:
        self._engine, self._graph, self._precision = engine, graph, precision
        self.buckets = list(buckets) if engine.specializes else []
        self._alone = (cores, 1) if wide else (1, lanes)
        self._shared = (1, lanes) if lanes > 1 else self._alone
        self._sessions: dict[tuple[int | None, int, int], Session] = {}
        self._loading = threading.Lock()
        self._check, self._most_checked = check, lanes + _MORE_THREADS_CHECKED
        # The threads that have checked each session, by its id.
        self._checked: dict[int, set[threading.Thread]] = {}

    def run(self, feeds: Tensors, alone: bool = True) -> Tensors:
        bucket = None
        if self.buckets:
            shapes = {name: array.shape for name, array in feeds.items()}
            bucket = self.buckets.index(shapes) if shapes in self.buckets else None
        return self.checked_session(bucket, alone, feeds).run(feeds)

    def checked_session(self, bucket: int | None, alone: bool, feeds: Tensors | None = None) -> Session:
        """Returns a session that has been checked on the calling thread, where a check is possible.

        An engine may give each thread its own copy of a graph, so one thread's check does not cover another.
        """
        session = self.session(bucket, alone)
        if self._check:
            threads, this = self._checked.setdefault(id(session), set()), threading.current_thread()
            is_due = this not in threads and len(threads) < self._most_checked
            if is_due and self._check(session, None if bucket is None else self.buckets[bucket], feeds):
                threads.add(this)
        return session

    def session(self, bucket: int | None, alone: bool) -> Session:
        """The session for a bucket, or for any shape. It is loaded on first use."""
        threads, streams = self._alone if alone else self._shared
        key = (bucket, threads, streams)
        if key not in self._sessions:
            with self._loading:
                if key not in self._sessions:
                    shapes = None if bucket is None else self.buckets[bucket]
                    self._sessions[key] = self._engine.load(
                        self._graph, self._precision, threads=threads, streams=streams, shapes=shapes
                    )
        return self._sessions[key]
