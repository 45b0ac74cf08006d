"""Engines that go wrong in the ways that real ones can. Tests register them through an entry point."""

import os
import signal
import threading
import time
from pathlib import Path

import numpy as np

from haizen.runtime.engines.onnxruntime import OnnxRuntime


class _Altered:
    def __init__(self, session, alter):
        self._session, self._alter = session, alter

    def run(self, feeds):
        return {name: self._alter(array) for name, array in self._session.run(feeds).items()}


class Sloppy(OnnxRuntime):
    def precisions(self):
        return ("float32",)

    def load(self, *arguments, **options):
        return _Altered(super().load(*arguments, **options), lambda array: array * 1.01)


class Crashing(Sloppy):
    def load(self, *arguments, **options):
        os.kill(os.getpid(), signal.SIGKILL)


class Leaky(Sloppy):
    """On a transformer's rewritten graph, it is wrong whenever texts share a run."""

    def load(self, graph, *arguments, **options):
        session = OnnxRuntime.load(self, graph, *arguments, **options)
        return _Altered(session, lambda array: array[::-1]) if graph.name == "optimised.onnx" else session


class Rounding(OnnxRuntime):
    """Its "bfloat16" has the error that ROUNDING names, as one build has on different CPUs."""

    def version(self):
        return os.environ["ROUNDING"]

    def precisions(self):
        return ("float32", "bfloat16")

    def load(self, graph, precision, **options):
        error = float(os.environ["ROUNDING"]) if precision == "bfloat16" else 0
        return _Altered(super().load(graph, precision, **options), lambda array: array * (1 + error))


class Noisy(Rounding):
    """Its "bfloat16" adds noise of the size that ROUNDING names, which depends on nothing but the input."""

    def load(self, graph, precision, **options):
        size = float(os.environ["ROUNDING"]) if precision == "bfloat16" else 0
        session = OnnxRuntime.load(self, graph, precision, **options)
        return _Altered(session, lambda array: array + size * np.sin(40 * array))


class Flaky(OnnxRuntime):
    """It passes any trial. Where FLAKY says so, it is wrong on some sessions or some threads."""

    specializes = True

    def precisions(self):
        return ("float32", "bfloat16")

    def load(self, graph, precision, **options):
        fault = os.environ.get("FLAKY")

        def alter(array):
            is_wrong = {
                "always": True,
                "on other threads": threading.current_thread() is not threading.main_thread(),
                "for other shapes": options["shapes"] is None,
            }
            return 0 * array if is_wrong.get(fault) else array

        return _Altered(super().load(graph, precision, **options), alter)


class Held(OnnxRuntime):
    """It holds up a compile until the file that HELD names exists, and is then ruled out."""

    def precisions(self):
        return ("float32",)

    def load(self, *arguments, **options):
        while not Path(os.environ["HELD"]).exists():
            time.sleep(0.02)
        raise RuntimeError("it only waits")
