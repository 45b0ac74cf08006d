"""A module's own `forward`, which answers whenever there is any doubt."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from haizen.compiler.autotune.modules.calls import Arguments
from haizen.compiler.autotune.modules.tracing import Trace

_LONGEST_PAUSE_SECONDS = 1


class _Thread(threading.local):
    is_inside = False  # True inside an original `forward`, where inner modules also stay on PyTorch.
    is_aside = False


this_thread = _Thread()


@contextmanager
def aside() -> Iterator[None]:
    """Marks this thread's calls as not traffic: they run in float32, and are not used for tuning."""
    this_thread.is_aside = True
    try:
        yield
    finally:
        this_thread.is_aside = False


class Original:
    def __init__(self, module: Any, forward: Callable[..., Any]) -> None:
        self.module, self.forward = module, forward
        self.gave_gradients = False
        self._running, self._gate = list[None](), threading.Lock()

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with self._gate:
            self._running.append(None)
        this_thread.is_inside = True
        try:
            return self.forward(*args, **kwargs)
        finally:
            this_thread.is_inside = False
            self._running.pop()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Holds new calls back, and gives those of other lanes a moment to finish.

        A fork in the middle of a call could inherit one of PyTorch's locks, which nothing would release.
        """
        with self._gate:
            deadline = time.monotonic() + _LONGEST_PAUSE_SECONDS
            while self._running and time.monotonic() < deadline:
                time.sleep(0.002)
            yield

    def observe(self, call: Arguments, trace: Trace | None) -> tuple[Any, Arguments, float]:
        """Runs the original, and returns its answer, a copy of the arguments from before, and the seconds
        taken.
        """
        before, started = call.copy(), time.perf_counter()
        answer = trace.run(self.run, call.args, call.kwargs) if trace else self.run(call.args, call.kwargs)
        return answer, before, time.perf_counter() - started

    def for_gradients(self, call: Arguments) -> Any:
        self.gave_gradients = True
        return self.run(call.args, call.kwargs)
