"""Write an imported graph into a bundle's folder."""

from pathlib import Path

import onnx
from onnx import helper

from haizen.core.errors import SetupError
from haizen.core.predictor import Signature
from haizen.core.tensors import Tensors, TensorSpec
from haizen.host import cpu
from haizen.host.quiet import silenced
from haizen.runtime.bundles.loading import LoadedBuild
from haizen.runtime.bundles.manifest import GRAPH_FILE, WEIGHTS_FILE, Build, Layout
from haizen.tasks.compiling import SavedGraph
from haizen.tasks.tensors.task import bare_task

TASK_GRAPH_FILE = "task.onnx"


def save_graph(model: onnx.ModelProto, folder: Path) -> SavedGraph:
    """Saves the graph into the bundle. This moves the weights out of `model` and into WEIGHTS_FILE."""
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
    signature = Signature("graph", "tensors", "tensors", inputs, outputs)
    reference = Build("onnxruntime", "reference", GRAPH_FILE)
    build = LoadedBuild(folder, reference, Layout(), cpu.cores(), bare_task(signature))

    def run(feeds: Tensors) -> Tensors:
        with silenced():
            return build.run([feeds])[0]

    return SavedGraph(model, signature, run)


def save_task_graph(model: onnx.ModelProto, folder: Path) -> tuple[TensorSpec, ...]:
    """Writes the graph with pre-processing folded in, which shares the weights. Returns its inputs."""
    (folder / TASK_GRAPH_FILE).write_bytes(model.SerializeToString())
    return tuple(map(_spec, model.graph.input))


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
    """Returns the inputs that are integers or are cast to them.

    Engines differ on large integers and on indices that are out of range.
    """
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
