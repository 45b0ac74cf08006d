"""LiteRT, TensorFlow's own interpreter, the reference for TFLite models."""

import importlib.util
import threading
from pathlib import Path
from typing import Any

import numpy as np

from haizen.core.errors import MissingExtra
from haizen.core.predictor import Signature
from haizen.core.tensors import Shapes, Tensors
from haizen.runtime.engines.base import Precision


def interpreter_for(graph: Path, threads: int = 1) -> Any:
    if not importlib.util.find_spec("ai_edge_litert"):
        raise MissingExtra("A TFLite model", "tensorflow")
    from ai_edge_litert.interpreter import Interpreter

    return Interpreter(str(graph), num_threads=threads)


class _Session:
    """An interpreter holds one run's tensors, so each thread has its own."""

    def __init__(self, graph: Path, threads: int, signature: Signature) -> None:
        self._graph, self._threads, self._signature = graph, threads, signature
        self._this_thread = threading.local()

    def run(self, feeds: Tensors) -> Tensors:
        # The interpreter is put back only after a successful run, because an error may leave it half resized.
        interpreter = vars(self._this_thread).pop("interpreter", None)
        interpreter = interpreter or interpreter_for(self._graph, self._threads)
        if interpreter.get_signature_list():
            outputs = interpreter.get_signature_runner(self._signature.name)(**feeds)
        else:
            outputs = _run_without_a_signature(interpreter, feeds)
        self._this_thread.interpreter = interpreter
        return {name: np.asarray(a, object if a.dtype.kind == "S" else None) for name, a in outputs.items()}


def _run_without_a_signature(interpreter: Any, feeds: Tensors) -> Tensors:
    inputs = interpreter.get_input_details()
    for each in inputs:
        interpreter.resize_tensor_input(each["index"], feeds[each["name"]].shape)
    interpreter.allocate_tensors()
    for each in inputs:
        interpreter.set_tensor(each["index"], feeds[each["name"]])
    interpreter.invoke()
    return {each["name"]: interpreter.get_tensor(each["index"]) for each in interpreter.get_output_details()}


class LiteRt:
    specializes = False

    def __init__(self, signature: Signature) -> None:
        self._signature = signature

    def load(
        self, graph: Path, precision: Precision, *, threads: int, streams: int, shapes: Shapes | None
    ) -> _Session:
        return _Session(graph, threads, self._signature)
