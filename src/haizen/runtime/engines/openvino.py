"""OpenVINO on the CPU, with NNCF for int8."""

import functools
import itertools
import logging
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from haizen.core.tensors import Array, Shapes, Tensors
from haizen.host import cpu
from haizen.host.imports import as_if_missing
from haizen.runtime.engines import winograd
from haizen.runtime.engines.base import Precision, Session, Unsuited, Variant, distribution_version

if TYPE_CHECKING:  # The guards' module imports OpenVINO, which must load only on first use.
    from haizen.runtime.engines.guards.instrument import Guards

_CONVOLUTIONS = ("Convolution", "GroupConvolution")
_HEADROOM = 1.25
_COMPUTE_NOTHING = ("Const", "Reshape", "Transpose", "Reorder", "Output")


@functools.cache
def _core() -> Any:
    import openvino

    return openvino.Core()


class _Session:
    def __init__(self, copies: Sequence[Any], borrowed: Sequence[Array], guards: "Guards") -> None:
        """`copies` are compiled models, which are handed out to threads in turn.

        `borrowed` are weights that the compiled models use but do not own, so the session keeps them alive.
        """
        import openvino

        compiled, self._copies = copies[0], itertools.cycle(copies)
        self.borrowed, self._guards, self._tensor = borrowed, guards, openvino.Tensor
        # The Python wrapper around this spends 0.1 ms sorting out forms of input that we never use.
        self._infer = openvino._pyopenvino.InferRequest.infer
        # A port also answers to the names of the tensors that were merged into it.
        self._names = [port.get_names() for port in compiled.outputs]
        self.inputs = {name for port in compiled.inputs for name in port.get_names()}
        self._this_thread = threading.local()

    def run(self, feeds: Tensors) -> Tensors:
        self._guards.check(feeds)
        if self.borrowed and not winograd.may_take(feeds):
            raise Unsuited("a value is too large for Winograd's tiles")
        request = getattr(self._this_thread, "request", None)
        if request is None:
            request = self._this_thread.request = next(self._copies).create_infer_request()
        tensors = {name: self._tensor(np.asarray(array, order="C")) for name, array in feeds.items()}
        results = self._infer(request, tensors, share_outputs=False, decode_strings=True).values()
        if self._guards.has_an_output and next(reversed(results)).any():
            raise Unsuited("a number, an index or a size is beyond what OpenVINO keeps exact")
        return {name: array for names, array in zip(self._names, results, strict=True) for name in names}


class OpenVino:
    specializes = True
    reads_tensorflow = True
    runs_optimised_graphs = True

    @property
    def variants(self) -> Mapping[str, Variant]:
        return {"winograd": _WithWinograd()}

    def version(self) -> str | None:
        return distribution_version("openvino")

    def precisions(self) -> Sequence[Precision]:
        found: list[Precision] = ["float32"]
        if "BF16" in _core().get_property("CPU", "OPTIMIZATION_CAPABILITIES"):
            found.append("bfloat16")
        if distribution_version("nncf"):
            found.append("int8")
        return found

    def load(
        self, graph: Path, precision: Precision, *, threads: int, streams: int, shapes: Shapes | None
    ) -> Session:
        from haizen.runtime.engines.guards.instrument import Guards

        model = _core().read_model(str(graph.parent if graph.stem == "saved_model" else graph))
        if shapes and model.inputs:
            model.reshape({name: list(shape) for name, shape in shapes.items()})
        guards, borrowed = Guards(model), self._rewrite(model)
        compiled = _compile(model, precision, threads, streams)
        if streams == 1 or not _computes_its_weights(compiled):
            return _Session([compiled], borrowed, guards)
        copies = [_compile(model, precision, threads, 1) for _ in range(streams)]
        return _Session(copies, borrowed, guards)

    def _rewrite(self, model: Any) -> list[Array]:
        return []

    # NNCF imports PyTorch, where that is installed, only to see that the model is not one of PyTorch's.
    @as_if_missing("torch")
    def quantize(self, graph: Path, calibration: Sequence[Tensors], folder: Path, spared: int) -> Path:
        import nncf
        import openvino
        from openvino import passes

        nncf.set_log_level(logging.ERROR)
        model = _core().read_model(str(graph))
        # NNCF corrects only the biases that it can see as constants.
        folding = passes.Manager()
        folding.register_pass(passes.ConstantFolding())
        folding.run_passes(model)
        kinds = [operation.get_type_name() for operation in model.get_ops()]
        convolutional = sum(kind in _CONVOLUTIONS for kind in kinds) > kinds.count("MatMul")
        head = _head(model) if convolutional else []
        stem = _stem(model, spared)
        # 7-bit weights cannot overflow, but cost accuracy, so only the layer that sees the pixels gets them.
        may_overflow = convolutional and not spared and cpu.int8_sums_saturate()
        overflow_fix = nncf.OverflowFix.FIRST_LAYER if may_overflow else nncf.OverflowFix.DISABLE
        quantized = nncf.quantize(
            model,
            nncf.Dataset(calibration),
            subset_size=len(calibration),
            model_type=None if convolutional else nncf.ModelType.TRANSFORMER,
            ignored_scope=nncf.IgnoredScope(names=stem + head, validate=False),
            advanced_parameters=nncf.AdvancedQuantizationParameters(overflow_fix=overflow_fix),
        )
        if spared > 1:
            _widen_ranges(quantized)
        if head and "MatMul" in kinds:
            # The head's weights can still be int8. In float32 they would push the other weights out of the
            # CPU's cache.
            quantized = nncf.compress_weights(
                quantized, ignored_scope=nncf.IgnoredScope(stem, validate=False)
            )
        openvino.save_model(quantized, str(folder / "graph.xml"), compress_to_fp16=False)
        return folder / "graph.xml"


class _WithWinograd(OpenVino):
    def suits(self, graph: Path, shapes: Shapes) -> bool:
        return winograd.suits(graph, shapes)

    def _rewrite(self, model: Any) -> list[Array]:
        return winograd.rewrite(model)


def _compile(model: Any, precision: Precision, threads: int, streams: int) -> Any:
    settings = {
        # Left alone, OpenVINO picks bfloat16 wherever the CPU has it.
        "INFERENCE_PRECISION_HINT": "bf16" if precision == "bfloat16" else "f32",
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
        "NUM_STREAMS": streams,
        "INFERENCE_NUM_THREADS": streams * threads,
        "ENABLE_HYPER_THREADING": True,
        # The front and other models share these cores.
        "ENABLE_CPU_PINNING": False,
    }
    # On one stream of one thread, OpenVINO drops a run's error and leaves the last run's outputs in place.
    # With no stream it runs on the caller's thread too, and raises.
    if streams * threads > 1 and cpu.cores() > 1:
        compiled = _core().compile_model(model, "CPU", settings)
        if compiled.get_property("INFERENCE_NUM_THREADS") > 1:
            return compiled
    return _core().compile_model(model, "CPU", settings | {"NUM_STREAMS": 0, "INFERENCE_NUM_THREADS": 1})


def _computes_its_weights(compiled: Any) -> bool:
    """Whether the compiled model computes weights at run time, as it does to dequantise them.

    On some loads, OpenVINO gives wrong values to streams that share such weights.
    """
    from_the_input: set[str] = set()
    for operation in compiled.get_runtime_model().get_ordered_ops():
        kind = operation.rt_info["layerType"].astype(str)
        inputs = (value.get_node().get_name() for value in operation.input_values())
        if kind == "Input" or from_the_input.intersection(inputs):
            from_the_input.add(operation.get_name())
        elif kind not in _COMPUTE_NOTHING:
            return True
    return False


def _stem(model: Any, convolutions: int) -> list[str]:
    """Returns the names of all layers that come before convolution number `convolutions` + 1.

    The layers between the convolutions are included, because quantising only them would be slower and less
    exact.
    """
    names = []
    for operation in model.get_ordered_ops() if convolutions else ():
        convolutions -= operation.get_type_name() in _CONVOLUTIONS
        if convolutions < 0:
            break
        if operation.get_type_name() not in ("Constant", "Parameter"):
            names.append(operation.get_friendly_name())
    return names


def _widen_ranges(model: Any) -> None:
    """Gives each activation headroom above NNCF's range, which is the samples' mean peak and so clips half of
    them. That pays only once the first layers, which need every step that they can get, are in float32.
    """
    from openvino import opset13

    for operation in model.get_ops():
        if operation.get_type_name() == "FakeQuantize":
            for limit in operation.inputs()[1:]:
                wider = np.asarray(limit.get_source_output().get_node().get_data() * _HEADROOM, np.float32)
                limit.replace_source_output(opset13.constant(wider).output(0))


def _head(model: Any) -> list[str]:
    """Returns the names of the pooling and dense layers after the last convolution.

    They take little of the time but cause much of int8's error.
    """
    before_a_convolution: set[str] = set()
    for operation in reversed(model.get_ordered_ops()):
        if operation.get_type_name() in _CONVOLUTIONS or operation.get_name() in before_a_convolution:
            before_a_convolution.update(value.get_node().get_name() for value in operation.input_values())
    return [
        operation.get_friendly_name()
        for operation in model.get_ops()
        if operation.get_type_name() in ("MatMul", "ReduceMean", "AvgPool")
        and operation.get_name() not in before_a_convolution
    ]
