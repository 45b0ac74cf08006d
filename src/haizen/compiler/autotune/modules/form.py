"""The life cycle of one form of call to a module: it is captured, compiled, compared and then trusted."""

import threading
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch

from haizen.compiler.autotune import compile_job
from haizen.compiler.autotune.modules import making
from haizen.compiler.autotune.modules.answering import answer_from
from haizen.compiler.autotune.modules.calls import Arguments, LeftAlone, masking_in, taken_apart, tensors_in
from haizen.compiler.autotune.modules.graph import MAX_SHAPES, Graph
from haizen.compiler.autotune.modules.original import Original, this_thread
from haizen.compiler.autotune.modules.places import storages_of
from haizen.compiler.autotune.modules.scripts import is_scripted
from haizen.compiler.autotune.modules.state import State
from haizen.compiler.autotune.modules.tracing import Trace
from haizen.compiler.autotune.status import AutotuneStatus
from haizen.core.tensors import Tensors
from haizen.host.child import explain

# Compiling takes many seconds, so a form must first have used enough calls and time. The warm-up calls are
# always slow, so their time is not counted.
WARM_UP_CALLS, _MIN_CALLS, _MIN_SECONDS = 2, 4, 0.1
_MAX_EXAMPLES = 6
_MAX_COMPILATIONS = 4  # A form is compiled again when new shapes arrive.
# A form is given up after this many consecutive calls with side effects. The first calls may only be
# importing or filling a cache.
_MAX_OBJECTIONS = 3


class CallSite(Protocol):
    """What a form needs of the site that holds it and the module's other forms."""

    name: str
    label: str
    status: AutotuneStatus
    original: Original

    @property
    def graph(self) -> Graph | None: ...
    @property
    def is_alone(self) -> bool: ...
    def load(self, folder: Path) -> Graph: ...
    def check_there_is_room(self) -> None: ...
    def say_once(self, reason: str) -> None: ...


class Form:
    def __init__(self, site: CallSite, state: State, graph: Graph | None) -> None:
        self._site, self._state, self.graph = site, state, graph
        self._lock = threading.RLock()
        self._examples: list[Arguments] = []
        self._calls, self._seconds = 0, 0.0  # These count the calls that no graph could take.
        self._compilations = self._objections = 0
        # The keys of the calls that were seen to read only what the state watches.
        self._pure: dict[Hashable, None] = {}
        self.is_compiling = self.is_left_alone = self._is_closed = False

    def close(self) -> None:
        """Drops the form's graph, because the module has changed."""
        self._is_closed = True
        if graph := self.graph:
            graph.close()

    def way_for(self, call: Arguments, feeds: Tensors, has_gradients: bool) -> Callable[[], Any] | None:
        """Returns a function that answers the call, or None if the module's own `forward` should."""
        graph, site = self.graph, self._site
        if not graph or not graph.takes(feeds):
            is_done = self.is_left_alone or self._compilations >= _MAX_COMPILATIONS
            is_idle = is_done or self.is_compiling or this_thread.is_aside
            return None if is_idle else lambda: self._capture(call, _key_of(call, feeds, 0))
        weights = [each for each in self._state.trainable if each.requires_grad] if has_gradients else []
        key = _key_of(call, feeds, len(weights))
        if key not in graph.checked or (graph.checked[key] and graph.watch.is_due()):
            return None if this_thread.is_aside else lambda: self._check(call, graph, key)
        if structure := graph.checked.get(key):
            return lambda: answer_from(graph, structure, site.original, call, feeds, weights, site.is_alone)
        return None

    @contextmanager
    def _autotune(self) -> Iterator[None]:
        """Guards autotuning work: an error in it leaves the form on PyTorch and never fails a call."""
        with self._lock:
            try:
                yield
            except Exception as error:
                graph, self.graph, self.is_left_alone, self._examples = self.graph, None, True, []
                if graph:
                    graph.close()
                self._site.say_once(str(error) if isinstance(error, LeftAlone) else explain(error))

    def _holds(self) -> bool:
        return not self._is_closed and self._state.holds()

    def _trace_for(self, key: Hashable) -> Trace | None:
        """Returns a new Trace, or None if calls with this key need no tracing.

        Each key is traced, since another shape may take another branch. TorchScript runs no Python, and its
        whole graph has been checked already.
        """
        is_known = key in self._pure or is_scripted(self._site.original.forward)
        return None if is_known else Trace()

    def _is_pure(self, trace: Trace | None, key: Hashable) -> bool:
        """Whether the call read only state that was watched throughout, and changed none of it.

        If so, any later call with this key behaves the same, for as long as that state is unchanged.
        """
        if trace is None:
            return self._holds()
        if trace.objection:
            self._objections += 1
            if self._objections >= _MAX_OBJECTIONS:
                raise LeftAlone(trace.objection)
            return False
        self._objections = 0
        if not (self._holds() and self._state.covers(trace) and self._holds()):
            return False
        if len(self._pure) >= MAX_SHAPES:
            del self._pure[next(iter(self._pure))]
        self._pure[key] = None
        return True

    def _capture(self, call: Arguments, key: Hashable) -> Any:
        answer, before, seconds = self._site.original.observe(call, trace := self._trace_for(key))
        with self._autotune():
            taken_apart(answer)
            self._check_for_effects(call, before, answer)
            if not self._is_pure(trace, key) or self.is_compiling or self.is_left_alone:
                return answer
            self._calls += 1
            self._seconds += seconds * (self._calls > WARM_UP_CALLS)
            if self._calls <= _MIN_CALLS or all(each.shapes != before.shapes for each in self._examples):
                self._examples = [*self._examples, before][-_MAX_EXAMPLES:]
            if self._calls >= _MIN_CALLS and self._seconds >= _MIN_SECONDS:
                self._start_compiling()
        return answer

    def _start_compiling(self) -> None:
        site = self._site
        if not self._compilations and not self.graph:
            site.check_there_is_room()
        calls = [*self._examples, *(self.graph.examples if self.graph else ())]
        with site.original.paused():
            finish = making.start(site.name, site.original.module, site.original.forward, self._state, calls)
        self.is_compiling, self._calls, self._seconds, self._examples = True, 0, 0.0, []
        self._compilations += 1
        if not site.graph:
            site.status.post(site.label, state="is being compiled, at low priority")
        compile_job.in_a_thread(lambda: self._take_delivery(finish, calls))

    def _take_delivery(self, finish: Callable[[], Path], calls: list[Arguments]) -> None:
        site = self._site
        try:
            graph = site.load(finish())
            graph.examples = list({call.shapes: call for call in calls}.values())[-_MAX_EXAMPLES:]
            if not self._is_closed and graph.is_proved:
                graph.begin()
        except Exception as error:
            if self.graph:  # The earlier graph keeps serving the shapes that it takes.
                self._compilations = _MAX_COMPILATIONS
            elif not self._is_closed:
                with self._autotune():
                    raise error
        else:
            with self._lock:
                if self.graph and self.graph.int8:
                    self.graph.int8.close()
                self.graph = graph
                if not graph.is_proved and not self._is_closed:
                    site.status.post(site.label, "", state="is being compared with PyTorch on live inputs")
        self.is_compiling = False

    def _check(self, call: Arguments, graph: Graph, key: Hashable) -> Any:
        site = self._site
        answer, before, seconds = site.original.observe(call, trace := self._trace_for(key))
        started = time.perf_counter()
        try:
            found = graph.run(graph.float32, before.feeds(), site.is_alone)
        except Exception:
            found = {}
        taken = time.perf_counter() - started
        with self._autotune():
            if self.graph is not graph or not self._is_pure(trace, key):
                return answer
            if trace and not graph.was_made_under(self._state.reads):
                site.status.announce(site.label, "reads other settings than its cached build did", "")
                self.graph = None
                graph.close()
                return answer
            structure, expected = taken_apart(answer)
            self._check_for_effects(call, before, answer)
            if not all(np.isfinite(each).all() for each in expected):
                return answer
            mismatch = graph.mismatch(found, expected) if found else "it fails"
            if key in graph.checked:
                graph.watch.record([not mismatch], seconds)
                site.status.count(site.label, compared=1, disagreed=bool(mismatch), fallbacks=bool(mismatch))
            if mismatch and (key in graph.checked or not any(graph.checked.values())):
                graph.disown(reason := f"its build answered a live input differently: {mismatch}")
                raise LeftAlone(reason)
            if mismatch:
                site.say_once("on some shapes its build answers differently")
            graph.note_a_check(key, None if mismatch else structure, None if trace else seconds / taken)
            graph.examples = graph.examples or [before]
        return answer

    def _check_for_effects(self, call: Arguments, before: Arguments, answer: Any) -> None:
        if not call.are_as(before):
            raise LeftAlone("it changes its arguments")
        others = storages_of([*call.tensors, *self._state.tensors])
        if set(filter(None, storages_of(tensors_in(answer)))).intersection(others):
            raise LeftAlone("its answer shares memory with its arguments or its weights")


def _key_of(call: Arguments, feeds: Tensors, trainable: int) -> Hashable:
    """Returns everything that a module's Python code can see of a call, except the tensors' values.

    A module that branches on those values fails to export.
    """
    modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
    return call.shapes, call.strides, masking_in(feeds), modes, trainable
