"""Spread the independent pieces of one batch over the lanes that have nothing to do.

The lane that has the batch asks the front for help, and the front lends it idle lanes for as long as no
request needs their cores. Unlike a run on all cores, that also uses a core that falls idle half-way.
"""

import contextvars
import heapq
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

P = TypeVar("P")
T = TypeVar("T")

# A lone run is taken to speed up with this power of the cores, and spreading has to gain more than that.
_WIDE_SCALING = 0.8


class _Pieces:
    """Each piece is handed out once, in order, until one fails."""

    def __init__(self, work: Callable[[Any, bool], Any], pieces: Sequence[Any]) -> None:
        self._work, self._pieces, self._context = work, pieces, contextvars.copy_context()
        self.results: list[Any] = [None] * len(pieces)
        self.failures: dict[int, Exception] = {}
        self.taken = self.running = 0

    @property
    def are_left(self) -> bool:
        return self.taken < len(self._pieces) and not self.failures

    def run(self, position: int) -> None:
        try:
            self.results[position] = self._context.copy().run(self._work, self._pieces[position], False)
        except Exception as error:
            self.failures[position] = error


class Crew:
    """One lane, and the lanes that are lent to its batch."""

    def __init__(self, lanes: int, ask_for_help: Callable[[], None]) -> None:
        self.lanes, self._ask_for_help = lanes, ask_for_help
        self.batch: int | None = None  # The lane sets this, and `is_long`, for each batch.
        self.is_long = self.has_asked = False
        self.pieces: _Pieces | None = None
        self._changed = threading.Condition()

    def run(self, work: Callable[[P, bool], T], pieces: Sequence[P]) -> list[T]:
        with self._changed:
            self.pieces = shared = _Pieces(work, pieces)
            self._changed.notify_all()
            if not self.has_asked:
                self.has_asked = True
                self._ask_for_help()
            while shared.are_left:
                self._run_the_next(shared)
            # This reports no progress, so a helper that hangs shows as a hang of this batch.
            self._changed.wait_for(lambda: not shared.running)
            self.pieces = None
        if shared.failures:
            raise shared.failures[min(shared.failures)]
        return shared.results

    def help(self, batch: int, is_recalled: Callable[[], bool]) -> None:
        """Runs pieces on another lane's thread, until the batch ends or that lane is recalled."""
        with self._changed:
            while self.batch == batch and not is_recalled():
                if self.pieces and self.pieces.are_left:
                    self._run_the_next(self.pieces)
                else:
                    self._changed.wait()

    def wake(self) -> None:
        """Has the helpers look again at whether they are still needed."""
        with self._changed:
            self._changed.notify_all()

    def _run_the_next(self, pieces: _Pieces) -> None:
        """The caller holds the lock, which is released while the piece runs."""
        position = pieces.taken
        pieces.taken, pieces.running = position + 1, pieces.running + 1
        self._changed.release()
        try:
            pieces.run(position)
        finally:
            self._changed.acquire()
            pieces.running -= 1
            if not pieces.running:
                self._changed.notify_all()


class _Thread(threading.local):
    crew: Crew | None = None


_thread = _Thread()


def lead(crew: Crew | None) -> None:
    """Gives the calling thread's batches this crew. With None, they are never spread."""
    _thread.crew = crew


def lanes_to_spread_over(alone: bool) -> int:
    """Returns 1 outside a lane, inside a piece, and for a short batch on a busy server."""
    crew = _thread.crew
    is_free = crew and crew.batch is not None and not crew.pieces and (alone or crew.is_long)
    return crew.lanes if crew and is_free else 1


def spread(
    work: Callable[[P, bool], T], pieces: Sequence[P], alone: bool, size_of: Callable[[P], int]
) -> list[T]:
    """Returns `work(piece, alone)` for each piece, or raises the error of one that fails.

    Pieces may run at once on other threads, and are then not alone. `size_of` tells their relative costs.
    """
    if len(pieces) > 1 and (lanes := lanes_to_spread_over(alone)) > 1 and _thread.crew:
        sizes = list(map(size_of, pieces))
        # The largest go first, so that the lanes end at about the same time.
        order = sorted(range(len(pieces)), key=lambda position: -sizes[position])
        if not alone or sum(sizes) >= _busiest_lane([sizes[n] for n in order], lanes) * lanes**_WIDE_SCALING:
            results = dict(zip(order, _thread.crew.run(work, [pieces[n] for n in order]), strict=True))
            return [results[position] for position in range(len(pieces))]
    return [work(piece, alone) for piece in pieces]


def _busiest_lane(sizes: Sequence[int], lanes: int) -> int:
    """Returns the most work that one lane gets, if each piece in turn goes to the first lane that is free."""
    loads = [0] * lanes
    for size in sizes:
        heapq.heapreplace(loads, loads[0] + size)
    return max(loads)
