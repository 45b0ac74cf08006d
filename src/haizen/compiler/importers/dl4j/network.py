"""Build an ONNX graph from a DL4J zip."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
from onnx import helper

from haizen.compiler.importers.base import Imported
from haizen.compiler.importers.dl4j.archive import NORMALIZER, Archive, read_archive
from haizen.compiler.importers.dl4j.builder import Builder, Value
from haizen.compiler.importers.dl4j.formats import CONFIGURATION
from haizen.compiler.importers.dl4j.inputs import Sizes, inputs_of, refuse_unknown_kinds
from haizen.compiler.importers.dl4j.layers import build_layer
from haizen.compiler.importers.dl4j.normalizer import Normalizer, read_normalizer
from haizen.compiler.importers.dl4j.preprocessors import build_preprocessor
from haizen.compiler.importers.dl4j.steps import Network, Step, at_step, read_network
from haizen.compiler.importers.dl4j.vertices import build_vertex, only
from haizen.core.errors import SetupError, one_line
from haizen.core.tensors import Array, Shapes

_FLOAT = onnx.TensorProto.FLOAT


def import_dl4j(path: Path, source: str, shapes: Sequence[Shapes]) -> Imported:
    try:
        archive = read_archive(path)
        normalizer = None if archive.normalizer is None else read_normalizer(archive.normalizer)
        network = read_network(archive.configuration)
        refuse_unknown_kinds(network)
        inputs = inputs_of(network, shapes)
        notes = (*(each.note for each in inputs.values() if each.note), *_notes(archive, normalizer))
        sizes = {name: each.sizes for name, each in inputs.items()}
        return Imported(_convert(network, sizes, archive.coefficients, normalizer), notes=notes)
    except SetupError as error:
        raise SetupError(f"{source}: {error}") from error
    except onnx.shape_inference.InferenceError as error:
        raise SetupError(f"{source}: the sizes of its layers do not fit: {one_line(error, 200)}") from error
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
        cause = f"{type(error).__name__}: {one_line(error)}"
        raise SetupError(f"{source}: {CONFIGURATION} is corrupt or not DL4J's: {cause}") from error


def _notes(archive: Archive, normalizer: Normalizer | None) -> tuple[str, ...]:
    notes = []
    if archive.coefficients.dtype != np.float32:
        notes.append(f"The weights are {archive.coefficients.dtype}, and are served in float32.")
    if normalizer:
        labels = ", and answers come in the labels' own units" if normalizer.labels else ""
        notes.append(f"{NORMALIZER} ({normalizer.kind}) is part of the graph: send raw features{labels}.")
    return tuple(notes)


def _convert(
    network: Network, sizes: dict[str, Sizes], coefficients: Array, normalizer: Normalizer | None
) -> onnx.ModelProto:
    if normalizer and (len(network.inputs) > 1 or (normalizer.labels and len(network.outputs) > 1)):
        raise SetupError(f"{NORMALIZER} is for one input and one output, but the network has more")
    graph = Builder(coefficients, network.inputs[0])
    values = {name: Value(name, len(axes) + 1) for name, axes in sizes.items()}
    is_double = bool(normalizer and coefficients.dtype.itemsize == 8 and normalizer.features.needs_doubles)
    if normalizer:
        values = {
            name: normalizer.features.applied(graph, value, sizes[name][0], is_double)
            for name, value in values.items()
        }
    for step in network.steps:
        with at_step(step.name):
            values[step.name] = _built(graph, step, [values[name] for name in step.reads])
    graph.expect_all_taken()
    for name, step_name in network.outputs.items():
        value = values[step_name]
        if normalizer and normalizer.labels:
            value = normalizer.labels.reverted(graph, value)
        graph.nodes.append(helper.make_node("Identity", [value.name], [name]))

    inputs = [_input(name, axes, is_double) for name, axes in sizes.items()]
    outputs = [
        helper.make_tensor_value_info(name, _FLOAT, [None] * values[step].rank)
        for name, step in network.outputs.items()
    ]
    built = helper.make_graph(graph.nodes, "dl4j", inputs, outputs, graph.constants)
    model = helper.make_model(built, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    return onnx.shape_inference.infer_shapes(model, strict_mode=True, data_prop=True)


def _built(graph: Builder, step: Step, values: list[Value]) -> Value:
    if step.parts[0].role == "vertex":
        return build_vertex(graph, step.parts[0], values)
    value = only(values, step.parts[-1])
    for part in step.parts:
        value = (build_layer if part.role == "layer" else build_preprocessor)(graph, part, value)
    return value


def _input(name: str, sizes: Sizes, is_double: bool) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(
        name, onnx.TensorProto.DOUBLE if is_double else _FLOAT, ["batch", *sizes]
    )
