"""Write an imported graph into a bundle's folder, with its task's pre-processing folded in."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from haizen.compiler.detection import picture_input
from haizen.compiler.importers.base import UnknownTask
from haizen.core.errors import SetupError
from haizen.core.predictor import Signature
from haizen.core.tensors import Array, TensorSpec
from haizen.runtime.bundles.manifest import GRAPH_FILE, WEIGHTS_FILE
from haizen.tasks.config import (
    PIXELS_INPUT,
    ClassifyImageConfig,
    DetectConfig,
    ImageSettings,
    ImageToImageConfig,
    TaskConfig,
    TensorsConfig,
)
from haizen.tasks.text import TOKEN_INPUTS

TASK_GRAPH_FILE = "task.onnx"


def save_graph(model: onnx.ModelProto, folder: Path) -> Signature:
    """Leaves `model` without its weights, which are then in WEIGHTS_FILE."""
    graph = model.graph
    # Old exporters list every weight as an input too, which keeps engines from folding them.
    weights = {tensor.name for tensor in graph.initializer}
    for value in [value for value in graph.input if value.name in weights]:
        graph.input.remove(value)
    model.ir_version = max(model.ir_version, 4)
    _unzip_maps(graph)
    if not graph.input:
        raise SetupError("the graph has no inputs, so its answer could never depend on a request")
    inputs, outputs = tuple(map(_spec, graph.input)), tuple(map(_spec, graph.output))
    onnx.external_data_helper.convert_model_to_external_data(
        model, location=WEIGHTS_FILE, size_threshold=2048
    )
    onnx.save(model, folder / GRAPH_FILE)
    return Signature("graph", "tensors", "tensors", inputs, outputs)


def _unzip_maps(graph: onnx.GraphProto) -> None:
    """scikit-learn's exporter wraps probabilities in a list of maps. Serve the matrix itself."""
    outputs = {value.name: value for value in graph.output}
    for node in graph.node:
        if node.op_type == "ZipMap" and node.output[0] in outputs:
            node.CopyFrom(helper.make_node("Identity", node.input, node.output))
            matrix = helper.make_tensor_value_info(node.output[0], onnx.TensorProto.FLOAT, [None, None])
            outputs[node.output[0]].CopyFrom(matrix)


def _spec(value: onnx.ValueInfoProto) -> TensorSpec:
    tensor = value.type.tensor_type
    dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type) if tensor.elem_type else None
    if dtype is None or dtype.kind not in "biufO" or dtype.isbuiltin != 1:
        raise SetupError(f"{value.name!r} is {dtype or 'not a tensor'}, which no request or reply can hold")
    sizes = tuple(axis.dim_value if axis.dim_value > 0 else None for axis in tensor.shape.dim)
    return TensorSpec(value.name, dtype.name, sizes if tensor.HasField("shape") else None)


def inputs_used_as_integers(graph: onnx.GraphProto) -> set[str]:
    """Those that are integers or are cast to them. Engines differ on large ones and on bad indices."""
    if any(node.op_type == "Loop" for node in graph.node):
        return set()  # A large value might be the loop's count, so none can be tried.
    found = {value.name for value in graph.input if _is_integer(value.type.tensor_type.elem_type)}
    origins = {value.name: {value.name} for value in graph.input}
    for node in graph.node:
        sources = {origin for name in node.input for origin in origins.get(name, ())}
        if node.op_type not in ("Shape", "Size"):
            origins.update(dict.fromkeys(node.output, sources))
        if node.op_type == "Cast" and _is_integer(helper.get_node_attr_value(node, "to")):
            found |= sources
    return found


def _is_integer(element_type: int) -> bool:
    return bool(helper.tensor_dtype_to_np_dtype(element_type).kind in "iu")


def check_task_fits(task: TaskConfig, graph: Signature) -> None:
    inputs = ", ".join(map(str, graph.inputs))
    if isinstance(task, ClassifyImageConfig):
        shape = (1, 3, *task.image.crop)
        if len(graph.inputs) != 1 or graph.inputs[0].dtype != "float32" or not graph.inputs[0].accepts(shape):
            raise UnknownTask(f"its config describes float32 images of {list(shape)}, but it takes {inputs}")
    elif isinstance(task, DetectConfig):
        if picture_input(graph) is None:
            raise UnknownTask(f"it takes {inputs}, not one picture")
        if task.resize == "shorter-side" and None not in (graph.inputs[0].shape or ())[1:]:
            raise UnknownTask(f"its config describes pictures of varying size, but it takes {inputs}")
    elif not isinstance(task, TensorsConfig | ImageToImageConfig):
        any_length = all(spec.accepts((1, 5)) and spec.accepts((1, 6)) for spec in graph.inputs)
        names = {spec.name for spec in graph.inputs}
        if not any_length or "input_ids" not in names or names - TOKEN_INPUTS.keys():
            raise UnknownTask(f"it takes {inputs}, not tokens of any length")


def save_image_graph(
    model: onnx.ModelProto, settings: ImageSettings | DetectConfig, folder: Path
) -> TensorSpec:
    """Make the graph take uint8 pixels as decoders give them. It shares the plain graph's weights."""
    graph = model.graph
    original = _spec(graph.input[0])
    batch = original.shape[0] if original.shape else None
    if isinstance(settings, DetectConfig):
        shape = [1, settings.height or "haizen_height", settings.width or "haizen_width", 3]
        planes, is_bgr = settings.planes, settings.channels == "bgr"
    else:
        shape, planes, is_bgr = [batch or "batch", *settings.crop, 3], True, settings.channels == "bgr"
    graph.input[0].CopyFrom(helper.make_tensor_value_info(PIXELS_INPUT, onnx.TensorProto.UINT8, shape))
    prelude: list[onnx.NodeProto] = []

    def then(operator: str, result: str, operand: tuple[str, Array] | None = None, **attributes: Any) -> None:
        inputs = [prelude[-1].output[0] if prelude else PIXELS_INPUT]
        if operand:
            graph.initializer.append(numpy_helper.from_array(operand[1], operand[0]))
            inputs.append(operand[0])
        prelude.append(helper.make_node(operator, inputs, [result], **attributes))

    if original.dtype != "uint8":
        then("Cast", "haizen_float", to=onnx.TensorProto.FLOAT)
    if planes:
        then("Transpose", "haizen_planes", perm=[0, 3, 1, 2])
    if is_bgr:
        then("Gather", "haizen_bgr", ("haizen_order", np.array([2, 1, 0])), axis=1 if planes else 3)
    if original.dtype == "uint8":
        then("Identity", original.name)
    else:
        mean, scale = (
            values.astype(np.float32).reshape((1, 3, 1, 1) if planes else (1, 1, 1, 3))
            for values in (np.array(settings.mean), 1 / np.array(settings.std))
        )
        then("Sub", "haizen_centred", ("haizen_mean", mean))
        then("Mul", original.name, ("haizen_scale", scale))
    for position, node in enumerate(prelude):
        graph.node.insert(position, node)
    (folder / TASK_GRAPH_FILE).write_bytes(model.SerializeToString())
    return _spec(graph.input[0])
