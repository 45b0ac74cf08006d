"""`dlr.DLRModel`, with both its API of 2018 and its later one."""

import json
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from haizen.core.channels import TO_CHANNELS_LAST, channels_last, fits_only_channels_last
from haizen.core.errors import SetupError
from haizen.core.predictor import Launch
from haizen.core.tensors import Array, Tensors, TensorSpec
from haizen.host import child
from haizen.host.quiet import disable_telemetry
from haizen.platforms.greengrass.resources import order_for
from haizen.runtime.bundles.manifest import read_manifest
from haizen.runtime.python.load import Model

VERSION = "1.10.0"
_DEVICES = ("cpu", "gpu", "opencl")


class DLRModel:
    """Takes (model_path, input_shape, output_shape, device), or (model_path, dev_type, dev_id, ...).

    With the first form `run` returns one array, and with the second a list of them. Whichever device is
    named, the model runs the build that was chosen for this machine.
    """

    def __init__(self, model_path: str | os.PathLike[str], *given: Any, **named: Any) -> None:
        is_of_2018 = "input_shape" in named or (bool(given) and isinstance(given[0], Mapping))
        keys = ("input_shape", "output_shape", "device") if is_of_2018 else ("dev_type", "dev_id")
        named |= dict(zip(keys, given, strict=False))
        if (device := named.get("device") or named.get("dev_type") or "cpu") not in _DEVICES:
            raise ValueError(f"the device must be one of {', '.join(_DEVICES)}; got {device!r}")
        if not Path(model_path).exists():
            raise ValueError(f"model_path {os.fspath(model_path)} does not exist")
        self._gives_one_array, self._output_shape = is_of_2018, named.get("output_shape")
        self._last_feeds: Tensors = {}
        path = os.path.realpath(model_path)
        shapes = {name: tuple(map(int, shape)) for name, shape in named.get("input_shape", {}).items()}
        try:
            self._load(path, shapes, None)
        except (SetupError, ValueError):
            if not shapes:
                raise
            # The model's files may not declare its input shapes, so the caller's are tried.
            self._load(path, shapes, json.dumps(shapes))
        # This run loads the session, so that the first call need not wait for it.
        if self._shapes.keys() == self._inputs.keys():
            self.run({name: np.zeros(self._shapes[name], spec.dtype) for name, spec in self._inputs.items()})

    def _load(self, path: str, shapes: Mapping[str, tuple[int, ...]], for_the_compiler: str | None) -> None:
        order = order_for(Path(path), for_the_compiler)
        launch = child.call("compile-for-dlr", order, Launch)
        stored = read_manifest(Path(launch.arguments["folder"])).model
        self._graph, self._inputs = stored.graph, {spec.name: spec for spec in stored.graph.inputs}
        self._shapes = {
            name: tuple(size or 1 for size in spec.shape)
            for name, spec in self._inputs.items()
            if spec.shape is not None and None not in spec.shape[1:]
        }
        if stored.task.input_shape:
            self._shapes = dict.fromkeys(self._inputs, stored.task.input_shape)
        elif stored.buckets:
            self._shapes = dict(stored.buckets[0])
        # Neo's Keras models take [N, C, H, W], and so code written for them sends that.
        is_keras = any(each.suffix in (".h5", ".keras") for each in (Path(path), *Path(path).glob("*")))
        self._turned = {
            name for name, spec in self._inputs.items() if is_keras and len(spec.shape or ()) == 4
        }
        for name, shape in self._by_our_names(shapes).items() if shapes else ():
            if fits_only_channels_last(self._inputs[name], shape):
                shape = channels_last(shape)
                self._turned.add(name)
            else:
                self._turned.discard(name)
            if not self._inputs[name].accepts(shape):
                raise ValueError(f"input_shape gives {list(shape)} for the input {self._inputs[name]}")
            self._shapes[name] = shape
        disable_telemetry()
        from haizen.runtime.bundles.predictor import BundlePredictor

        self._model = Model(BundlePredictor(**launch.arguments, is_lazy=True))

    def _by_our_names(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Maps inputs to the model's names. A lone input may have any, since exports often rename it."""
        if len(given) == len(self._inputs) == 1:
            return dict(zip(self._inputs, given.values(), strict=True))
        if given.keys() != self._inputs.keys():
            raise ValueError(f"the model takes {', '.join(self._inputs)}; got {', '.join(map(str, given))}")
        return dict(given)

    def run(self, input_values: Mapping[str, Any] | Any) -> Any:
        named = (
            input_values if isinstance(input_values, Mapping) else {next(iter(self._inputs)): input_values}
        )
        feeds = {
            name: self._fitted(self._inputs[name], value) for name, value in self._by_our_names(named).items()
        }
        answers = self._model(feeds, signature=self._graph.name)
        self._last_feeds, outputs = feeds, [np.array(answers[spec.name]) for spec in self._graph.outputs]
        if not self._gives_one_array:
            return outputs
        if self._output_shape and math.prod(self._output_shape) != outputs[0].size:
            raise ValueError(
                f"output_shape is {self._output_shape}, but the model gives {list(outputs[0].shape)}"
            )
        return outputs[0].reshape(self._output_shape or outputs[0].shape)

    def _fitted(self, spec: TensorSpec, value: Any) -> Array:
        """Fits a value to an input. A flattened array is accepted if it has the right number of elements."""
        array, shape = np.asarray(value), self._shapes.get(spec.name)
        if array.dtype != spec.dtype and spec.dtype != "float32":
            raise ValueError(f"the input {spec.name!r} must be {spec.dtype}; got {array.dtype}")
        if spec.name in self._turned and not spec.accepts(array.shape):
            if shape and array.ndim < 4 and array.size == math.prod(shape) and array.shape != shape[1:]:
                array = array.reshape(shape[0], shape[3], *shape[1:3])
            array = array.transpose(TO_CHANNELS_LAST) if array.ndim == 4 else array
        # Reshaping three or more axes that are in another order would scramble the values.
        is_plain = np.squeeze(array).ndim < 3 or np.squeeze(array).shape == tuple(
            n for n in shape or () if n != 1
        )
        if (
            shape is not None
            and array.size == math.prod(shape)
            and is_plain
            and not spec.accepts(array.shape)
        ):
            array = array.reshape(shape)
        if not spec.accepts(array.shape):
            wanted = f"{math.prod(shape):,} elements, as {list(shape)}" if shape else str(spec)
            raise ValueError(f"the input {spec.name!r} needs {wanted}; got {list(array.shape)}")
        return np.ascontiguousarray(array, spec.dtype).reshape(array.shape)

    def get_input(self, name: str, shape: Sequence[int] | None = None) -> Array:
        if name not in self._last_feeds:
            raise ValueError(f"the model has not been run with an input {name!r}")
        return self._last_feeds[name].reshape(shape or self._last_feeds[name].shape).copy()

    def get_input_names(self) -> list[str]:
        return list(self._inputs)

    def get_output_names(self) -> list[str]:
        return [spec.name for spec in self._graph.outputs]

    def get_input_dtypes(self) -> list[str]:
        return [spec.dtype for spec in self._graph.inputs]

    def get_output_dtypes(self) -> list[str]:
        return [spec.dtype for spec in self._graph.outputs]

    def get_input_name(self, index: int) -> str:
        return self.get_input_names()[index]

    def get_output_name(self, index: int) -> str:
        return self.get_output_names()[index]

    def get_input_dtype(self, index: int) -> str:
        return self.get_input_dtypes()[index]

    def get_output_dtype(self, index: int) -> str:
        return self.get_output_dtypes()[index]

    def get_version(self) -> str:
        return VERSION

    def has_metadata(self) -> bool:
        return True
