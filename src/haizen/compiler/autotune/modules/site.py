"""Where a handler calls one module. Each call goes to a build that is known to hold for it, or to PyTorch."""

import shutil
import threading
import time
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any

import torch

from haizen.compiler.autotune.modules import making
from haizen.compiler.autotune.modules.calls import Arguments, LeftAlone, are_ordinary
from haizen.compiler.autotune.modules.form import WARM_UP_CALLS, Form
from haizen.compiler.autotune.modules.graph import Cores, Graph
from haizen.compiler.autotune.modules.original import Original, this_thread
from haizen.compiler.autotune.modules.stand_in import put_in_front
from haizen.compiler.autotune.modules.state import State, global_hooks
from haizen.compiler.autotune.modules.tracing import has_a_foreign_mode
from haizen.compiler.autotune.status import AutotuneStatus
from haizen.core.model_spec import Autotune
from haizen.core.stages import spent
from haizen.host import cpu
from haizen.host.child import explain

_MAX_GRAPHS, _MAX_FORMS, _MAX_REASONS = 4, 64, 4
# A change to the module is taken as temporary until this many consecutive calls have seen it.
_PATIENCE = 8
_MAX_CHANGES, _STABLE_SECONDS = 3, 600


class Site:
    calls_of_all = 0
    _is_in_a_copy = False

    def __init__(
        self, module: Any, label: str, settings: Autotune, status: AutotuneStatus, lanes: int
    ) -> None:
        self.module, self.name, self.label, self.status = module, settings.name, label, status
        self._settings, self._cores = settings, Cores(torch.get_num_threads(), min(lanes, cpu.cores()))
        self.calls = self._running = self._misses = self._changes = 0
        self._changed_at = time.monotonic()
        self._lock = threading.RLock()
        self._state: State | None = None
        self._forms: dict[Hashable, Form] = {}
        self._cached: dict[str, Graph] = {}
        self._said: set[str] = set()
        self._is_left_alone = False
        self.original = Original(module, put_in_front(module, self._answer))

    @classmethod
    def stand_down(cls) -> None:
        """Sends every call to PyTorch. A forked child needs this, since it lacks the engines' threads."""
        cls._is_in_a_copy = True

    @property
    def graph(self) -> Graph | None:
        """A graph that is serving calls to this module, if there is one."""
        return next((f.graph for f in list(self._forms.values()) if f.graph and f.graph.is_proved), None)

    @property
    def is_settled(self) -> bool:
        forms = list(self._forms.values())
        return self._is_left_alone or bool(self.graph) or any(form.is_left_alone for form in forms)

    @property
    def is_alone(self) -> bool:
        """Whether the calling thread's call may use all the module's cores, as it would on PyTorch."""
        return self._running <= 1 and torch.get_num_threads() > 1

    def load_what_is_cached(self) -> None:
        try:
            self._state = State(self.module, self.original.forward)
            for key, folder in making.cached(self._state):
                self._cached[key] = graph = self.load(folder)
                graph.begin()
        except Exception:  # If the error matters, the first call will hit it again and report it.
            self._state = None

    def load(self, folder: Path) -> Graph:
        return Graph(folder, self.label, self._settings, self.status, self._cores)

    def check_there_is_room(self) -> None:
        if sum(bool(form.graph or form.is_compiling) for form in list(self._forms.values())) >= _MAX_GRAPHS:
            raise LeftAlone(f"it is called in more than {_MAX_GRAPHS} ways")

    def say_once(self, reason: str) -> None:
        """Reports, once for each reason, why some calls stay on PyTorch.

        Other calls may still be compiled.
        """
        if reason not in self._said and len(self._said) < _MAX_REASONS:
            self._said.add(reason)
            if self.graph:
                self.status.note(f"{self.label} is left on PyTorch for some calls: {reason}")
            else:
                self.status.announce(self.label, f"is left on PyTorch: {reason}", "")

    def _answer(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if this_thread.is_inside or self._is_in_a_copy or torch.compiler.is_compiling():
            return self.original.forward(*args, **kwargs)
        self.calls += 1
        Site.calls_of_all += 1
        self._running += 1
        self._cores.was_alone = self.is_alone
        started, way = time.perf_counter(), None
        try:
            try:
                way = None if self._is_left_alone else self._way_for(args, kwargs)
            except LeftAlone as reason:
                self.say_once(str(reason))
            except Exception as error:
                self._leave_alone(explain(error))
            return way() if way else self.original.run(args, kwargs)
        finally:
            self._running = max(0, self._running - 1)
            spent("engine", started, time.perf_counter())

    def _way_for(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[], Any] | None:
        """Returns a function that answers the call, or None if the module's own `forward` should.

        Raising LeftAlone has the same effect as None, and gives a reason for the log.
        """
        if (
            torch.is_autocast_enabled("cpu")
            or torch.jit.is_tracing()
            or global_hooks()
            or has_a_foreign_mode()
        ):
            raise LeftAlone("it runs under autocast, tracing, global hooks or one of PyTorch's modes")
        call, has_gradients = Arguments.of(args, kwargs), torch.is_grad_enabled()
        if has_gradients and (self.original.gave_gradients or any(t.requires_grad for t in call.tensors)):
            raise LeftAlone("gradients are asked of it")
        if torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0:
            raise LeftAlone("gradients are asked of it")
        if not call.tensors:
            raise LeftAlone("it is given no tensor")
        state, feeds = self._unchanged_state(), call.feeds()
        if not state or not are_ordinary(feeds):
            return None
        return self._form_of(call, state).way_for(call, feeds, has_gradients)

    def _form_of(self, call: Arguments, state: State) -> Form:
        if (form := self._forms.get(call.form)) is None:
            with self._lock:
                if len(self._forms) >= _MAX_FORMS:
                    raise LeftAlone("its arguments that are not tensors take too many values")
                if (form := self._forms.get(call.form)) is None:
                    form = Form(self, state, self._cached.pop(making.key_of(call.form), None))
                    if state is self._state:
                        self._forms[call.form] = form
        return form

    def _unchanged_state(self) -> State | None:
        if (state := self._state) and state.holds():
            self._misses = 0
            return state
        with self._lock:
            self._misses += 1
            is_a_visit = self._misses < _PATIENCE and self.calls > WARM_UP_CALLS
            if state is not self._state or (state and is_a_visit):
                return None
            try:
                if state:
                    self._forget()
                self._state = State(self.module, self.original.forward)
            except LeftAlone as reason:
                self._leave_alone(str(reason))
            return self._state

    def _forget(self) -> None:
        if time.monotonic() - self._changed_at > _STABLE_SECONDS:
            self._changes = 0
        self._changes, self._changed_at, self._misses = self._changes + 1, time.monotonic(), 0
        if graph := self.graph:
            self.status.announce(self.label, "has changed, so PyTorch answers until it is compiled again", "")
            # These weights existed only in memory, so their builds cannot be reused and would fill the disk.
            if self._changes > 1:
                shutil.rmtree(graph.folder.parent, ignore_errors=True)
        self._close()
        if self._changes > _MAX_CHANGES:
            raise LeftAlone("its weights or attributes keep changing")

    def _close(self) -> None:
        for graph in self._cached.values():
            graph.close()
        for form in self._forms.values():
            form.close()
        self._state, self._forms, self._cached = None, {}, {}

    def _leave_alone(self, reason: str) -> None:
        with self._lock:
            if not self._is_left_alone:
                self._is_left_alone = True
                self._close()
                self.status.announce(self.label, f"is left on PyTorch: {reason}", "")
