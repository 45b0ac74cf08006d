"""TensorFlow, the reference for its own models. It runs one signature of a SavedModel."""

import functools
import importlib.util
import os
import re
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from haizen.core.errors import BadInput, MissingExtra, one_line
from haizen.core.predictor import Signature
from haizen.core.tensors import Array, Shapes, Tensors
from haizen.host import cpu
from haizen.host.imports import as_if_missing
from haizen.host.quiet import silenced
from haizen.runtime.engines.base import Precision

_NODE_MARKS = re.compile(r"\{\{function_node [^}]*\}\}|\[\[.*?\]\]+|=== Source Location Trace.*", re.DOTALL)
_loading = threading.Lock()


@functools.cache
def library() -> Any:
    if not importlib.util.find_spec("tensorflow"):
        raise MissingExtra("A TensorFlow model", "tensorflow")
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    # TensorFlow tries this import, which loads all of Keras and Matplotlib. A session needs neither, and
    # `tf.keras` still loads when it is first used.
    with silenced(), as_if_missing("keras.src.optimizers"):
        import tensorflow

        tensorflow.config.list_physical_devices()  # TensorFlow prints warnings here if there is no GPU.
    tensorflow.get_logger().setLevel("ERROR")
    tensorflow.config.experimental.enable_tensor_float_32_execution(False)
    return tensorflow


class SavedModel:
    """A SavedModel loaded into a session, as TensorFlow Serving loads it.

    `tf.saved_model.load` is not used because it fails on some older models.
    """

    def __init__(self, folder: Path) -> None:
        tf = library()
        config = tf.compat.v1.ConfigProto(intra_op_parallelism_threads=cpu.cores(), allow_soft_placement=True)
        config.gpu_options.allow_growth = True
        self.graph = tf.Graph()
        self.session = tf.compat.v1.Session(graph=self.graph, config=config)
        with self.graph.as_default():
            self.meta_graph = tf.compat.v1.saved_model.load(
                self.session, _serving_tags(folder), str(folder), clear_devices=True
            )

    def add(self, graph_def: Any) -> str:
        """Imports a graph into the session, and returns the prefix of its nodes' names.

        The imported graph shares the model's variables and tables that have the same names.
        """
        with _loading, self.graph.as_default():
            prefix: str = self.graph.unique_name("haizen", mark_as_used=False)
            library().import_graph_def(graph_def, name=prefix)
        return f"{prefix}/"

    def function(self, feeds: Sequence[str], fetches: Sequence[str], targets: Sequence[str] = ()) -> Any:
        """Returns a function from the fed arrays to the fetched ones.

        Unlike `Session.run`, the function does not enforce the declared shapes.
        """
        from tensorflow.core.protobuf import config_pb2

        distinct = list(dict.fromkeys(fetches))
        options = config_pb2.CallableOptions(feed=feeds, fetch=distinct, target=targets)
        with _loading:
            call = self.session._make_callable_from_options(options)

        def run(*arrays: Array) -> list[Array]:
            found = dict(zip(distinct, call(*arrays), strict=True))
            return [_as_array(found[name]) for name in fetches]

        return run


def _as_array(value: Any) -> Array:
    return np.asarray(value, dtype=object if isinstance(value, bytes) else None)


def _serving_tags(folder: Path) -> list[str]:
    from tensorflow.python.saved_model.loader_impl import parse_saved_model

    sets = [list(graph.meta_info_def.tags) for graph in parse_saved_model(str(folder)).meta_graphs]
    return sets[0] if len(sets) == 1 else ["serve"]


_open = functools.cache(SavedModel)


def saved_model(folder: Path) -> SavedModel:
    """Loads a model once per process, so that all its signatures and builds share one state."""
    with _loading:
        return _open(folder)


def is_the_inputs_fault(error: Exception) -> bool:
    errors = library().errors
    if isinstance(error, errors.UnimplementedError):  # Fused kernels raise this for an unusual shape.
        return bool(re.search(r"broadcast|depth|dimension|shape|cast", error.message, re.IGNORECASE))
    return isinstance(error, errors.InvalidArgumentError | errors.OutOfRangeError)


class _Session:
    def __init__(self, model: SavedModel, signature: Signature) -> None:
        self._signature = signature
        defaults = model.meta_graph.signature_def[signature.name].defaults
        self._defaults = {name: library().make_ndarray(value) for name, value in defaults.items()}
        self._call = model.function(
            *([s.node for s in side] for side in (signature.inputs, signature.outputs))
        )

    def run(self, feeds: Tensors) -> Tensors:
        inputs, outputs = self._signature.inputs, self._signature.outputs
        given = self._defaults | feeds
        try:
            arrays = self._call(*(given[spec.name] for spec in inputs))
        except Exception as error:
            if not is_the_inputs_fault(error):
                raise
            cause = one_line(Exception(_NODE_MARKS.sub("", str(error))))
            arrived = ", ".join(f"{name!r} {list(array.shape)}" for name, array in feeds.items())
            raise BadInput(
                f"the model refused this input: {cause}; it got {arrived} and declares "
                f"{', '.join(map(str, inputs))}"
            ) from None
        return {spec.name: array for spec, array in zip(outputs, arrays, strict=True)}


class TensorFlow:
    specializes = False

    def __init__(self, signature: Signature) -> None:
        self._signature = signature

    def load(
        self, graph: Path, precision: Precision, *, threads: int, streams: int, shapes: Shapes | None
    ) -> _Session:
        return _Session(saved_model(graph.parent), self._signature)
