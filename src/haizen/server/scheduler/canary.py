"""Evaluate a new version: copy requests to a shadow, and roll back a canary that does badly."""

import asyncio
import contextlib
import functools
import statistics
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from haizen.core.errors import HaizenError
from haizen.core.messages import AGREES, Request, Result
from haizen.server.scheduler.deployment import Deployment
from haizen.server.scheduler.queue import QueuedRequest
from haizen.server.scheduler.split import EvenSpread
from haizen.server.state.records import Canary

_MAX_WAITING_COPIES = 32
_TIMED = 1000
_SMALLEST_WINDOW = 200


def _outcome(queued: QueuedRequest) -> Result | HaizenError | None:
    if queued.result.cancelled():
        return None
    error = queued.result.exception()
    return error if isinstance(error, HaizenError) else queued.result.result()


def _seconds_running(queued: QueuedRequest) -> float:
    """Leaves out the time in the queue, because a shadow's requests deliberately wait longer."""
    return time.monotonic() - queued.queued_at - queued.waited


class _Window:
    """Counts how many of the most recent requests had some outcome, such as an error."""

    def __init__(self, size: int) -> None:
        self._events: deque[bool] = deque(maxlen=max(size, _SMALLEST_WINDOW))
        self._count = 0

    def add(self, has_happened: bool) -> None:
        if len(self._events) == self._events.maxlen:
            self._count -= self._events[0]
        self._events.append(has_happened)
        self._count += has_happened

    def excess(self, percent: float | None, at_least: int) -> str | None:
        seen = len(self._events)
        is_over = percent is not None and seen >= at_least and 100 * self._count > percent * seen
        return f"{self._count} of its last {seen} requests, which is over {percent:g}%" if is_over else None


class Judge:
    def __init__(self, canary: Canary, deployment: Deployment, roll_back: Callable[[str], None]) -> None:
        self.canary, self.deployment, self._roll_back = canary, deployment, roll_back
        # Another version that has traffic, which gets the requests that the canary refuses.
        self.second_opinion: Deployment | None = None
        self._errors, self._disagreements = _Window(canary.judge_after), _Window(canary.judge_after)

    def on_refused_input(self, request: Request) -> None:
        """Sends a request that the canary refused to another version, to learn who was at fault.

        If that version answers it, the refusal counts as an error of the canary.
        """
        other = self.second_opinion
        if not other or len(other.background) >= _MAX_WAITING_COPIES or other.described().retry == "never":
            return
        with contextlib.suppress(HaizenError):
            queued = other.submit_in_the_background(request._replace(compare_with=None), other.limits.timeout)
            queued.result.add_done_callback(functools.partial(self._on_second_opinion, queued))

    def _on_second_opinion(self, queued: QueuedRequest, _: object) -> None:
        if isinstance(outcome := _outcome(queued), Result) and outcome.status < 400:
            if outcome.rest:
                outcome.rest.close()
            self.note(has_failed=True)

    def note(self, has_failed: bool, disagrees: bool | None = None) -> None:
        self._errors.add(has_failed)
        if disagrees is not None:
            self._disagreements.add(disagrees)
        canary = self.canary
        if excess := self._errors.excess(canary.errors, canary.judge_after):
            self._roll_back(f"it failed {excess}")
        elif excess := self._disagreements.excess(canary.disagreement, canary.judge_after):
            self._roll_back(f"it disagreed on {excess}")


class Mirror:
    """Copies a share of the live requests to a shadow, and counts how its answers compare.

    The workers compare the answers themselves, so every protocol is judged alike.
    """

    def __init__(self, candidate: Deployment, percent: float) -> None:
        self.candidate, self.percent = candidate, percent
        self.judge: Judge | None = None
        self.counts = dict.fromkeys(("agreed", "disagreed", "failed", "skipped"), 0)
        self.last_difference = ""
        self._seconds: deque[tuple[float, float]] = deque(maxlen=_TIMED)
        self._spread = EvenSpread()

    def wants_one(self) -> bool:
        return 100 * self._spread.next() < self.percent

    def copy(self, queued: QueuedRequest, answer: Result) -> None:
        candidate = self.candidate
        if not answer.summary or len(candidate.background) >= _MAX_WAITING_COPIES:
            self.counts["skipped"] += 1
            return
        try:
            request = queued.request._replace(compare_with=answer.summary)
            copy = candidate.submit_in_the_background(request, candidate.limits.timeout)
        except HaizenError as error:
            self._count("skipped" if error.status < 500 else "failed", str(error))
        else:
            copy.result.add_done_callback(functools.partial(self._compare, copy, _seconds_running(queued)))

    def _compare(self, copy: QueuedRequest, live_seconds: float, _: object) -> None:
        outcome = _outcome(copy)
        if isinstance(outcome, Result) and outcome.rest:
            outcome.rest.close()
            self._count("skipped")
        elif outcome is None or not copy.waited:
            # The copy never left the queue, which is not the shadow's fault.
            self._count("skipped")
        elif isinstance(outcome, HaizenError):
            self._count("failed", str(outcome))
        elif outcome.has_failed or outcome.status >= 400:
            self._count("failed", f"status {outcome.status}: {outcome.body[:200].decode(errors='replace')}")
        elif not outcome.summary:
            self._count("skipped")
        else:
            self._seconds.append((live_seconds, _seconds_running(copy)))
            self._count("agreed" if outcome.summary == AGREES else "disagreed", outcome.summary.decode())

    def _count(self, verdict: str, difference: str = "") -> None:
        self.counts[verdict] += 1
        if verdict in ("disagreed", "failed"):
            self.last_difference = difference.strip()
        if self.judge and verdict != "skipped":
            self.judge.note(verdict == "failed", verdict != "agreed")

    def report(self) -> dict[str, Any]:
        compared = sum(self.counts.values()) - self.counts["skipped"]
        live, shadow = (
            [round(1000 * statistics.median(each), 3) for each in zip(*self._seconds, strict=True)]
            if self._seconds
            else (None, None)
        )
        return {
            "compared": compared,
            **self.counts,
            "agreement": self.counts["agreed"] / compared if compared else None,
            "median_ms": shadow,
            "live_median_ms": live,
            "last_difference": self.last_difference,
        }


class CanaryObserver:
    """Watches one deployment's requests, in order to copy them to a shadow, judge a canary, or both."""

    def __init__(self, mirror: Mirror | None, judge: Judge | None) -> None:
        self._mirror, self._judge = mirror, judge

    def marked(self, request: Request) -> Request:
        return request._replace(compare_with=b"") if self._mirror and self._mirror.wants_one() else request

    def follow(self, queued: QueuedRequest) -> None:
        if self._judge or queued.request.compare_with is not None:
            queued.result.add_done_callback(functools.partial(self._on_done, queued))

    def on_refusal(self) -> None:
        if self._judge:
            self._judge.note(has_failed=True)

    def _on_done(self, queued: QueuedRequest, _: "asyncio.Future[Result]") -> None:
        if (outcome := _outcome(queued)) is None:
            return
        if self._judge and not 400 <= outcome.status < 500:
            self._judge.note(outcome.status >= 500)
        elif self._judge and isinstance(outcome, Result):
            self._judge.on_refused_input(queued.request)
        is_an_answer = isinstance(outcome, Result) and outcome.status < 400
        if self._mirror and queued.request.compare_with is not None and is_an_answer:
            self._mirror.copy(queued, outcome)  # type: ignore[arg-type]
