"""Record the lines of Python that one call runs, and the first native function that it should not call."""

import os
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

import torch

from haizen.compiler.autotune.modules import allowed
from haizen.compiler.autotune.modules.ranking import UseTracker

# Frames from these files are not traced: haizen's own wrappers, and the look-up of a module that is already
# imported. A real import is still caught, since it calls native code.
_OURS, _IMPORTING = f"{Path(__file__).parent}/", "<frozen importlib._bootstrap>"
_OF_INFERENCE_MODE = (torch.inference_mode.__enter__.__code__, torch.inference_mode.__exit__.__code__)


class Trace:
    def __init__(self) -> None:
        self.lines: dict[tuple[int, int], set[int]] = {}  # The key is the ids of the code and of its globals.
        self.code: dict[tuple[int, int], tuple[CodeType, dict[str, Any]]] = {}
        self.variables: set[bytes] = set()  # The environment variables that the call read.
        self.objection = ""
        self._is_warning = False

    def run(self, call: Callable[..., Any], *arguments: Any) -> Any:
        """Calls `call` under the trace. Python's hooks are per thread, so other calls are not slowed."""
        if sys.gettrace() or sys.getprofile():
            self.objection = "a debugger or a profiler is attached, so what it does cannot be followed"
            return call(*arguments)
        with _without_our_mode():
            sys.settrace(self._enter)
            sys.setprofile(self._profile)
            try:
                return call(*arguments)
            finally:
                is_whole = sys.gettrace() == self._enter and sys.getprofile() == self._profile
                sys.setprofile(None)
                sys.settrace(None)
                if not is_whole and not self.objection:
                    self.objection = "what it does cannot be followed"

    def _enter(self, frame: FrameType, event: str, argument: Any) -> Any:
        code = frame.f_code
        if self.objection or self._is_warning or code.co_filename.startswith((_OURS, _IMPORTING)):
            return None
        if code.co_name.endswith("_dispatcher") and frame.f_globals.get("__name__", "").startswith("numpy."):
            # A dispatcher only returns its arguments, and NumPy keeps it where a Walk cannot reach it.
            return None
        if code.co_qualname.startswith("_Environ."):
            self._note_a_variable(frame)
        if (key := (id(code), id(frame.f_globals))) not in self.code:
            self.code[key], self.lines[key] = (code, frame.f_globals), set()
        lines = self.lines[key]
        lines.add(frame.f_lineno)

        def on_a_line(frame: FrameType, event: str, argument: Any) -> Any:
            lines.add(frame.f_lineno)
            return None  # Returning None keeps this as the frame's trace function, without a reference cycle.

        return on_a_line

    def _note_a_variable(self, frame: FrameType) -> None:
        if frame.f_code.co_name == "__getitem__":
            if isinstance(name := frame.f_locals["key"], str | bytes):
                self.variables.add(os.fsencode(name))
        else:
            self.objection = "it changes the environment variables, or reads them all"

    def _profile(self, frame: FrameType, event: str, function: Any) -> None:
        if function is warnings.warn and event != "return":
            self._is_warning = event == "c_call"
        elif event == "c_call" and not (self.objection or self._is_warning):
            is_ours = frame.f_code.co_filename.startswith(_OURS)
            # pybind11 does not tell which class an `__enter__` belongs to, so inference mode is recognised by
            # the calling frame.
            is_a_mode = frame.f_code in _OF_INFERENCE_MODE
            if not (is_ours or is_a_mode or allowed.allows(function)):
                self.objection = objection_to(function, frame)


def objection_to(function: Any, frame: FrameType) -> str:
    where = f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"
    return f"it calls {allowed.name_of(function)} ({where}), which may read or change more than its arguments"


def has_a_foreign_mode() -> bool:
    """Whether a PyTorch mode other than haizen's is active.

    A mode, such as `with torch.device(...)`, can change what any operator does.
    """
    if torch._C._len_torch_dispatch_stack():
        return True
    modes = torch.overrides._get_current_function_mode_stack() if torch._C._len_torch_function_stack() else []
    return not all(isinstance(each, UseTracker) for each in modes)


@contextmanager
def _without_our_mode() -> Iterator[None]:
    is_on = torch._C._len_torch_function_stack()
    with torch.overrides._pop_mode_temporarily() if is_on else nullcontext():
        yield
