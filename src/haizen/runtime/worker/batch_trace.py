"""Collects the ids, spans and inputs of a batch that has a logged, traced or captured request."""

import contextvars
import time
from collections.abc import Sequence
from typing import Any

from haizen.core.predictor import Call
from haizen.core.stages import Claim, collected
from haizen.runtime.framing import STEP_SPAN, Note, Span
from haizen.runtime.worker.stage_timer import Marks

# This limit is per parent span. A model that generates text may record a stage for each token.
_MAX_SPANS = 100
_MAX_STEPS = 1000


class BatchTrace:
    def __init__(self, notes: Sequence[Note | None]) -> None:
        self._notes = notes
        known = [note for note in notes if note]
        self.request_ids = " ".join(dict.fromkeys(note[0] for note in known))
        self.ticket = known[0][1]  # A pipeline's batch is one request.
        self.is_traced = any(note[2] for note in known)
        self._to_unix = time.time() - time.perf_counter()
        self._steps: list[Span] = []
        self._inputs: dict[int, list[tuple[str, bytes]]] = {}

    def on_decoded(self, position: int, call: Call) -> None:
        """Captures a call's inputs.

        This must run before the model sees the call, since it may change them.
        """
        if (note := self._notes[position]) and note[3]:
            from haizen.runtime.worker.input_files import files_of

            self._inputs[position] = files_of(call)

    def on_step(self, name: str, started: float, ended: float, has_failed: bool) -> None:
        """Records a pipeline step's span. This must be called on the thread that ran the step."""
        if self.is_traced and len(self._steps) < _MAX_STEPS:
            own = [claim for claim in collected() if claim[1] >= started]
            self._steps.append(self._span(STEP_SPAN + name, started, ended, has_failed, self._spans(own)))

    def findings(self, marks: Marks, claims: list[Claim], unclaimed: str) -> dict[str, Any] | None:
        if not self.is_traced and not any(note and note[3] for note in self._notes):
            return None
        spans = self._all_spans(marks, claims, unclaimed) if self.is_traced else []
        return {"size": len(self._notes), "spans": spans, "inputs": self._inputs}

    def _all_spans(self, marks: Marks, claims: list[Claim], unclaimed: str) -> list[Span]:
        arrived, decoded, predicted, encoded = marks
        first, last = ("decode", arrived, decoded), ("encode", predicted, encoded)
        if self._steps:
            between = sorted(self._steps, key=lambda span: span[1])
        elif unclaimed == "handler":
            between = [self._span(unclaimed, decoded, predicted, False, self._spans(claims))]
        else:
            return self._spans([first, *claims, last])
        return [self._span(*first), *between, self._span(*last)]

    def _spans(self, claims: list[Claim]) -> list[Span]:
        """Converts claims to spans, merging consecutive claims of the same stage."""
        joined: list[Claim] = []
        for stage, started, ended in claims:
            if joined and joined[-1][0] == stage:
                started = joined.pop()[1]
            joined.append((stage, started, ended))
        return [self._span(*claim) for claim in joined[:_MAX_SPANS]]

    def _span(
        self, name: str, started: float, ended: float, has_failed: bool = False, inner: Sequence[Span] = ()
    ) -> Span:
        return name, started + self._to_unix, ended + self._to_unix, has_failed, inner


# Coroutines inherit this variable from the lane that started them.
BATCH_TRACE: contextvars.ContextVar[BatchTrace | None] = contextvars.ContextVar("batch_trace", default=None)
