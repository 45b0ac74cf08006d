"""A build whose sessions are each checked before they answer. If one fails, the next build takes over.

The compiler evaluates a build once, in another process. An engine can still load it wrongly, sometimes only
on some loads or threads. So each thread first gives each session an input whose answer is known.
"""

import functools
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from haizen.core.errors import Cancelled, one_line
from haizen.core.tensors import Array, Shapes, Tensors
from haizen.host.memory import give_back
from haizen.runtime.bundles.checks import Check, each_check
from haizen.runtime.bundles.loading import LoadedBuild, with_its_spares
from haizen.runtime.bundles.manifest import CHECKS_FILE, Build, Candidate, Layout, Model, Plan
from haizen.runtime.bundles.reruns import guarded, rerun_plan
from haizen.runtime.engines.base import Session, Unsuited
from haizen.runtime.engines.batching import Batcher
from haizen.runtime.engines.packing import first_text
from haizen.tasks.base import Task
from haizen.tasks.comparator import Comparator

# Sound sessions of a reduced build round differently from each other, so the limit leaves a margin. Wrong
# weights give an error near 1.
_ERROR_GROWTH, _ERROR_ALWAYS_ALLOWED = 2, 0.15
# A synthetic input that is far from the samples can give even a sound int8 build a larger error than this.
# Such an input proves nothing about a session, so it is skipped.
_LARGEST_TELLING_ERROR = 0.2


class _FailedCheck(Exception):
    pass


class CheckedBuild:
    """Runs feeds as LoadedBuild does, but checks each session first. Sessions load on first use."""

    def __init__(
        self,
        folder: Path,
        model: Model,
        plan: Plan,
        task: Task[Any],
        has_checks: bool = True,
        on_fallback: Callable[[Build, str], None] = lambda build, news: None,
        float32: Callable[[], "CheckedBuild"] | None = None,
    ) -> None:
        """`has_checks` is false for a task other than the bundle's own, whose answers are not stored.

        `float32` returns a build that the caller holds anyway, which a guard then uses in place of its own.
        """
        self.task, self._folder, self._model = task, folder, model
        self._has_checks, self._on_fallback = has_checks, on_fallback
        self._cores, self._layout = plan.machine.cores, plan.chosen.layout
        passed = [each for each in plan.candidates if each.outcome == "passed"]
        passed.sort(key=lambda each: each.per_second or 0, reverse=True)
        self._waiting = [plan.chosen, *passed, Candidate(model.reference_build, "passed")]
        self._changing, self._has_given_way = threading.Lock(), False
        self._reference: LoadedBuild | None = None
        self._float32, self._own_float32, self._is_float32_warm = float32, None, False
        if not float32 and any(each.build.guard for each in self._waiting):
            self._own_float32 = CheckedBuild(
                folder,
                model,
                rerun_plan(plan, model, task),
                task,
                has_checks,
                lambda _, news: on_fallback(self.build, f"for close calls, {news}"),
            )
        self._take_the_next()

    @property
    def batcher(self) -> Batcher:
        return self._current.batcher

    def warm_up(self, modes: Sequence[bool]) -> None:
        """Load and check the sessions that requests usually need, so that those do not wait for one."""
        first = [check.feeds for check in itertools.islice(self._stored(), 1)]
        build = self._current
        try:
            for alone in modes:
                # A lone request is seldom more than one row, and each session holds a copy of the weights.
                for bucket, shapes in enumerate(build.runner.buckets):
                    if not alone or next(iter(shapes.values()))[:1] == (1,):
                        build.runner.checked_session(bucket, alone)
                if not first and not build.runner.buckets:
                    build.runner.session(None, alone)
                # A build that packs has no shape of its own for a full batch.
                for size in {1, 1 if alone or build.packs else self._layout.max_batch}:
                    build.run_all(first * size, alone)
        except (_FailedCheck, Unsuited) as failure:
            self._give_up(build, failure)
            self.warm_up(modes)
        # A guard that no sample needed loads float32 only when a request does.
        if self._own_float32 and self.build.guard and self.build.guard.share:
            self._warm_up_float32(self._own_float32)

    def _warm_up_float32(self, build: "CheckedBuild") -> None:
        self._is_float32_warm = True
        build.warm_up([False])
        give_back(self._folder)  # Loading it leaves a second copy of the weights behind.

    def run(self, group: Sequence[Tensors], alone: bool = True) -> list[Tensors]:
        build, guard = self._current_and_its_guard
        try:
            # The group may have been formed for an earlier build. Its replacement may not be able to batch
            # rows, so after a fallback the feeds are grouped again.
            numbers = build.run_all(group, alone) if self._has_given_way else build.run(group, alone)
        except _FailedCheck as failure:
            self._give_up(build, failure)
            return self.run(group, alone)
        if not (guard and guard.margin):
            return numbers
        exactly = functools.partial(self._run_in_float32, alone)
        return [
            guarded(self._model, self.task, guard.margin, feeds, each, exactly)
            for feeds, each in zip(group, numbers, strict=True)
        ]

    def _run_in_float32(self, alone: bool, feeds: Tensors) -> Tensors:
        if self._own_float32 and not self._is_float32_warm:
            self._warm_up_float32(self._own_float32)
        build = self._float32() if self._float32 else self._own_float32
        assert build is not None
        return build.run([feeds], alone)[0]

    def _take_the_next(self) -> None:
        """Switches to the next candidate build, keeping the number of lanes that the worker already has."""
        candidate, now = self._waiting.pop(0), self._layout
        self.build, own = candidate.build, candidate.layout
        layout = Layout(now.lanes, now.wide, min(own.max_batch, now.max_batch), own.buckets, own.run_tokens)
        check = functools.partial(self._check, self.build, layout.max_batch)
        self._current = with_its_spares(
            self._folder, self._model, self.build, layout, self._cores, self.task, check
        )
        # Another lane must never see one build with another's guard.
        self._current_and_its_guard = self._current, self.build.guard

    def _give_up(self, failed: LoadedBuild, failure: Exception) -> None:
        with self._changing:
            if failed is self._current:
                before, self._has_given_way = self.build, True
                self._take_the_next()
                news = f"{before.name} failed its check as it loaded, so {self.build.name} serves: {failure}"
                self._on_fallback(self.build, news)

    def _stored(self) -> Iterator[Check]:
        checks = each_check(self._folder / CHECKS_FILE) if self._has_checks else ()
        return (check for check in checks if check.expected is not None)

    def _check(
        self, build: Build, max_batch: int, session: Session, bucket: Shapes | None, live: Tensors | None
    ) -> bool:
        """Checks a session, and returns whether any input could test it.

        Raises _FailedCheck if the session is wrong. `live` is the request's input that is waiting for the
        session, if any.
        """
        comparator = self.task.comparator
        rows = next(iter(bucket.values()))[0] if bucket and max_batch > 1 else 1
        batcher = Batcher(
            _OneSession(session, bucket),
            rows,
            self.task.padding,
            build.mixes_rows,
            self.task.has_several_rows,
        )
        errors = itertools.chain(build.check_errors, itertools.repeat(None if build.is_reduced else 0))
        for check, error in zip(self._stored(), errors, strict=False):
            if (
                error is None
                or error > _LARGEST_TELLING_ERROR
                or not comparator.can_differ(check.expected or {})
            ):
                continue
            try:
                group = [check.feeds] * max(rows // max(map(_rows, check.feeds.values())), 1)
                found = [self.task.read(check.feeds, each) for each in batcher.run(group, True)]
            except Unsuited:
                continue
            except Cancelled:
                raise  # The request that waits for the session has gone, which is not the build's fault.
            except Exception as cause:
                raise _FailedCheck(one_line(cause, 160)) from cause
            for each in found:
                _compare(build, comparator, each, check.expected or {}, error)
            return True
        if live is not None:
            self._check_on(first_text(live) if self._current.packs else live, build, session)
        return live is not None

    def _check_on(self, live: Tensors, build: Build, session: Session) -> None:
        """Compares the session with the reference on a request's input, when no stored input can test it.

        The reference stays loaded only until one such comparison has run.
        """
        reference = self._reference = self._reference or LoadedBuild(
            self._folder, self._model.reference_build, Layout(), 1, self.task
        )
        try:
            expected = reference.runner.run(live)
        except Exception as error:
            raise Unsuited("the reference refuses this input") from error
        found, comparator, self._reference = session.run(live), Comparator(), None
        if not self.task.comparator.outputs_are_ordered:
            found, expected = self.task.read(live, found), self.task.read(live, expected)
            comparator = self.task.comparator
        if comparator.can_differ(expected):
            _compare(build, comparator, found, expected, _LARGEST_TELLING_ERROR)


class _OneSession:
    """A runner with a single session, so that a Batcher cannot choose any but the one being checked."""

    def __init__(self, session: Session, bucket: Shapes | None) -> None:
        self._session, self.buckets = session, [bucket] if bucket else []

    def run(self, feeds: Tensors, alone: bool = True) -> Tensors:
        if self.buckets and {name: array.shape for name, array in feeds.items()} != self.buckets[0]:
            raise Unsuited("the input does not fit the bucket")
        return self._session.run(feeds)


def _rows(array: Array) -> int:
    return max(len(array), 1) if array.ndim else 1


def _compare(build: Build, comparator: Comparator, found: Tensors, expected: Tensors, usual: float) -> None:
    """Raises _FailedCheck if `found` is too far from `expected`.

    `usual` is the relative error that a sound session of a reduced build has on this input.
    """
    if not build.is_reduced:
        if differs := comparator.difference(found, expected):
            raise _FailedCheck(differs)
        return
    error, limit = comparator.error([found], [expected]), _ERROR_GROWTH * usual + _ERROR_ALWAYS_ALLOWED
    if not error <= limit:
        raise _FailedCheck(f"its relative error is {error:.3g}, and a sound session's is under {limit:.3g}")
