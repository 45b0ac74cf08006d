"""Where a handler calls one module. Each call goes to a build that is known to hold for it, or to PyTorch.

A form of call is captured, compiled in the background, and then compared with the original on live calls.
The original answers all of that time, and afterwards whenever there is any doubt.
"""

import shutil
import threading
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from haizen.codecs.arrays import write_npz
from haizen.core.settings import Learning
from haizen.core.stages import spent
from haizen.core.tensors import Tensors
from haizen.host.child import explain
from haizen.learning import errand
from haizen.learning.board import Board
from haizen.learning.modules import making
from haizen.learning.modules.calls import Arguments, LeftAlone, Mould, are_ordinary, taken_apart
from haizen.learning.modules.gradients import with_gradients
from haizen.learning.modules.graph import Graph
from haizen.learning.modules.ranking import Uses
from haizen.learning.modules.stand_in import put_in_front
from haizen.learning.modules.state import State, global_hooks
from haizen.learning.rows import rows_of

# Compiling takes half a minute, so a form must have cost something first. Its first calls are always slow.
_WARM_UP_CALLS, _MIN_CALLS, _MIN_SECONDS = 2, 4, 0.1
_MAX_EXAMPLES, _MAX_GRAPHS, _MAX_FORMS = 6, 4, 64
_MAX_COMPILATIONS = 4  # Of one form, as new shapes arrive.
# Calls in a row that find the module changed, before that counts as its new state and not as a visit.
_PATIENCE = 8
_MAX_CHANGES, _STABLE_SECONDS = 3, 600


class _Thread(threading.local):
    is_inside = False  # Of another site's original.
    is_aside = False


_thread = _Thread()


@contextmanager
def aside() -> Iterator[None]:
    """Calls that are no traffic: they are answered in float32, and nothing is learnt from them."""
    _thread.is_aside = True
    try:
        yield
    finally:
        _thread.is_aside = False


@dataclass(slots=True)
class _Form:
    graph: Graph | None = None
    examples: list[Arguments] = field(default_factory=list)
    calls: int = 0  # Those that no graph took, and their seconds.
    seconds: float = 0.0
    compilations: int = 0
    is_compiling: bool = False
    is_left_alone: bool = False


class Site:
    calls_of_all = 0
    _is_in_a_copy = False

    def __init__(self, module: Any, label: str, settings: Learning, board: Board, lanes: int) -> None:
        self.module, self.label = module, label
        self._settings, self._board, self._lanes = settings, board, lanes
        self.calls = self._running = self._misses = self._changes = 0
        self._changed_at = time.monotonic()
        self._lock = threading.RLock()
        self._state: State | None = None
        self._forms: dict[Hashable, _Form] = {}
        self._cached: dict[str, Graph] = {}
        self._said: set[str] = set()
        self._is_left_alone = self._needs_gradients = False
        self._original = put_in_front(module, self._answer)

    @classmethod
    def stand_down(cls) -> None:
        """An engine's threads are not in a forked process."""
        cls._is_in_a_copy = True

    @property
    def graph(self) -> Graph | None:
        """One that is answering."""
        return next((f.graph for f in list(self._forms.values()) if f.graph and f.graph.is_proved), None)

    @property
    def is_settled(self) -> bool:
        return (
            self._is_left_alone
            or bool(self.graph)
            or any(f.is_left_alone for f in list(self._forms.values()))
        )

    def load_what_is_cached(self) -> None:
        try:
            self._state = State(self.module)
            for key, folder in making.cached(self._state):
                self._cached[key] = graph = self._load(folder)
                graph.begin()
        except Exception:  # If it matters, the first call will meet it again, and say so.
            self._state = None

    def _load(self, folder: Path) -> Graph:
        return Graph(folder, self.label, self._settings, self._board, self._lanes)

    def _answer(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if _thread.is_inside or self._is_in_a_copy or torch.compiler.is_compiling():
            return self._original(*args, **kwargs)
        self.calls += 1
        Site.calls_of_all += 1
        self._running += 1
        started = time.perf_counter()
        try:
            try:
                way = None if self._is_left_alone else self._way_for(args, kwargs)
            except Exception as error:
                way = self._leave_alone(error)
            return way() if way else self._run_the_original(args, kwargs)
        finally:
            self._running = max(0, self._running - 1)
            spent("engine", started, time.perf_counter())

    def _run_the_original(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        _thread.is_inside = True
        try:
            return self._original(*args, **kwargs)
        finally:
            _thread.is_inside = False

    def _way_for(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[], Any] | None:
        """None is the original."""
        if torch.is_autocast_enabled("cpu") or torch.jit.is_tracing() or global_hooks():
            return self._say_once("under autocast, tracing or global hooks")
        try:
            call = Arguments.of(args, kwargs)
            has_gradients = torch.is_grad_enabled()
            if has_gradients and (self._needs_gradients or any(each.requires_grad for each in call.tensors)):
                return None
            if not call.tensors:
                raise LeftAlone("it is given no tensor")
            if torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0:
                return None
            state, feeds = self._unchanged_state(), call.feeds()
        except LeftAlone as reason:
            return self._say_once(str(reason))
        if not state or not are_ordinary(feeds) or not (form := self._form_of(call)) or form.is_left_alone:
            return None
        graph = form.graph
        if not graph or not graph.takes(feeds):
            may_compile = not form.is_compiling and form.compilations < _MAX_COMPILATIONS
            return (
                (lambda: self._capture(call, form, state)) if may_compile and not _thread.is_aside else None
            )
        weights = [each for each in state.trainable if each.requires_grad] if has_gradients else []
        key = call.shapes, len(weights)
        if key not in graph.checked or (graph.checked[key] and graph.watch.is_due()):
            return None if _thread.is_aside else lambda: self._check(call, form, state, graph, key)
        return (mould := graph.checked[key]) and (lambda: self._run(call, feeds, graph, mould, weights))

    def _unchanged_state(self) -> State | None:
        if (state := self._state) and state.holds():
            self._misses = 0
            return state
        with self._lock:
            self._misses += 1
            if state is not self._state or (
                state and self._misses < _PATIENCE and self.calls > _WARM_UP_CALLS
            ):
                return None
            if state:
                self._forget()
            try:
                self._state = State(self.module)
            except LeftAlone as reason:
                self._leave_alone(reason)
            return self._state

    def _forget(self) -> None:
        if time.monotonic() - self._changed_at > _STABLE_SECONDS:
            self._changes = 0
        self._changes, self._changed_at, self._misses = self._changes + 1, time.monotonic(), 0
        if graph := self.graph:
            self._board.announce(self.label, "has changed, so PyTorch answers until it is compiled again", "")
            if self._changes > 1:  # These weights never were on disk, and would fill it.
                shutil.rmtree(graph.folder.parent, ignore_errors=True)
        self._close()
        if self._changes > _MAX_CHANGES:
            raise RuntimeError("its weights or attributes keep changing")

    def _close(self) -> None:
        for graph in [*self._cached.values(), *(form.graph for form in self._forms.values())]:
            if graph:
                graph.close()
        self._state, self._forms, self._cached = None, {}, {}

    def _leave_alone(self, error: Exception) -> None:
        with self._lock:
            if not self._is_left_alone:
                self._is_left_alone = True
                self._close()
                reason = str(error) if type(error) in (LeftAlone, RuntimeError) else explain(error)
                self._board.announce(self.label, f"is left on PyTorch: {reason}", "")

    def _say_once(self, reason: str) -> None:
        """For what is true of some calls, and perhaps not of all."""
        if reason not in self._said and len(self._said) < _MAX_GRAPHS:
            self._said.add(reason)
            if self.graph:
                self._board.note(f"{self.label} is left on PyTorch for some calls: {reason}")
            else:
                self._board.announce(self.label, f"is left on PyTorch: {reason}", "")

    def _form_of(self, call: Arguments) -> _Form | None:
        if (form := self._forms.get(call.form)) is None:
            if len(self._forms) >= _MAX_FORMS:
                return self._say_once("its arguments that are not tensors take too many values")
            form = self._forms.setdefault(call.form, _Form(self._cached.pop(making.key_of(call.form), None)))
        return form

    @contextmanager
    def _learning(self, form: _Form) -> Iterator[None]:
        """The handler has its answer, and must get it whatever happens here."""
        try:
            with self._lock:
                yield
        except Exception as error:
            reason = str(error) if isinstance(error, LeftAlone) else explain(error)
            with self._lock:
                graph, form.graph, form.is_left_alone, form.examples = form.graph, None, True, []
                if graph:
                    graph.close()
                self._say_once(reason)

    def _observe(self, call: Arguments) -> tuple[Any, Arguments, float]:
        """The original's answer, the arguments as they were, and its seconds."""
        before, started = call.copy(), time.perf_counter()
        return self._run_the_original(call.args, call.kwargs), before, time.perf_counter() - started

    def _capture(self, call: Arguments, form: _Form, state: State) -> Any:
        answer, before, seconds = self._observe(call)
        with self._learning(form):
            _check_for_effects(call, before)
            taken_apart(answer)
            if state is not self._state or not state.holds() or form.is_compiling:
                return answer
            form.calls += 1
            form.seconds += seconds * (form.calls > _WARM_UP_CALLS)
            if form.calls <= _MIN_CALLS or all(each.shapes != before.shapes for each in form.examples):
                form.examples = [*form.examples, before][-_MAX_EXAMPLES:]
            if form.calls >= _MIN_CALLS and form.seconds >= _MIN_SECONDS:
                self._start_compiling(form, state)
        return answer

    def _start_compiling(self, form: _Form, state: State) -> None:
        if (
            not form.compilations
            and sum(bool(f.graph or f.is_compiling) for f in self._forms.values()) >= _MAX_GRAPHS
        ):
            raise LeftAlone(f"it is called in more than {_MAX_GRAPHS} ways")
        calls = [*form.examples, *(form.graph.examples if form.graph else ())]
        finish = making.start(self._settings.name, self.module, self._original, state, calls)
        form.is_compiling, form.calls, form.seconds, form.examples = True, 0, 0.0, []
        form.compilations += 1
        if not self.graph:
            self._board.post(self.label, state="is being compiled, at low priority")
        errand.in_a_thread(lambda: self._take_delivery(form, state, finish, calls))

    def _take_delivery(
        self, form: _Form, state: State, finish: Callable[[], Path], calls: list[Arguments]
    ) -> None:
        try:
            graph = self._load(finish())
            graph.examples = list({call.shapes: call for call in calls}.values())[-_MAX_EXAMPLES:]
            if state is self._state and graph.is_proved:
                graph.begin()
        except Exception as error:
            if form.graph:  # It goes on with the shapes that it has.
                form.compilations = _MAX_COMPILATIONS
            elif state is self._state:
                with self._learning(form):
                    raise error
        else:
            with self._lock:
                if form.graph and form.graph.int8:
                    form.graph.int8.close()
                form.graph = graph
                if not graph.is_proved and state is self._state:
                    self._board.post(self.label, "", state="is being compared with PyTorch on live inputs")
        form.is_compiling = False

    def _check(self, call: Arguments, form: _Form, state: State, graph: Graph, key: Hashable) -> Any:
        answer, before, seconds = self._observe(call)
        started = time.perf_counter()
        try:
            found = graph.run(graph.float32, before.feeds(), self._running <= 1)
        except Exception:
            found = {}
        taken = time.perf_counter() - started
        with self._learning(form):
            if form.graph is not graph or state is not self._state or not state.holds():
                return answer
            _check_for_effects(call, before)
            mould, expected = taken_apart(answer)
            if not all(np.isfinite(each).all() for each in expected):
                return answer
            mismatch = graph.mismatch(found, expected) if found else "it fails"
            if key in graph.checked:
                graph.watch.record([not mismatch], seconds)
                self._board.count(self.label, compared=1, disagreed=bool(mismatch), fallbacks=bool(mismatch))
            if mismatch and (key in graph.checked or not any(graph.checked.values())):
                graph.disown(reason := f"its build answered a live input differently: {mismatch}")
                raise LeftAlone(reason)
            if mismatch:
                self._say_once("on some shapes its build answers differently")
            graph.note_a_check(key, None if mismatch else mould, seconds / taken)
            if not graph.examples:
                graph.examples = [before]
        return answer

    def _run(self, call: Arguments, feeds: Tensors, graph: Graph, mould: Mould, weights: list[Any]) -> Any:
        int8 = None if _thread.is_aside else graph.int8
        learnt, alone = int8 and int8.build, self._running <= 1
        try:
            found = graph.run(learnt or graph.float32, feeds, alone)
            if not all(np.isfinite(each).all() for each in found.values()):
                raise FloatingPointError
            if int8 and learnt and int8.watch.is_due():
                started = time.perf_counter()
                expected, specs = graph.run(graph.float32, feeds, alone), graph.signature.outputs
                verdicts = list(map(learnt.task.agrees, rows_of(found, specs), rows_of(expected, specs)))
                int8.record(learnt, verdicts, time.perf_counter() - started)
                found = expected
        except Exception:  # Such as an index out of range, for which the handler expects PyTorch's own error.
            return self._run_the_original(call.args, call.kwargs)
        tensors: Any = [torch.from_numpy(np.asarray(each)) for each in found.values()]
        if any(mould.needs_gradient):
            kept = call.copy()
            tensors = with_gradients(
                tensors, mould.needs_gradient, weights, lambda: self._for_gradients(kept)
            )
        if int8 and int8.wants_samples:
            if int8.agree_on is None:
                graph.uses = graph.uses or Uses()
                int8.agree_on = graph.uses.follow(dict(zip(found, tensors, strict=True)))
            else:
                specs = graph.signature.inputs
                int8.offer(map(write_npz, rows_of({s.name: feeds[s.name] for s in specs}, specs)), ".npz")
        return mould.filled(tensors)

    def _for_gradients(self, call: Arguments) -> Any:
        self._needs_gradients = True
        return self._run_the_original(call.args, call.kwargs)


def _check_for_effects(call: Arguments, before: Arguments) -> None:
    if not call.are_as(before):
        raise LeftAlone("it changes its arguments")
