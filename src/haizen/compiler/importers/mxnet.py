"""Build an ONNX graph from MXNet's NAME-symbol.json and NAME-0000.params, with no MXNet."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from haizen.artifacts.files import ModelFiles
from haizen.compiler.importers.base import Imported, guess_note, varying_axes
from haizen.compiler.importers.mxnet_operators import OPERATORS, TAKE_A_LABEL, Builder, Layer, Unsupported
from haizen.compiler.importers.mxnet_params import read_params
from haizen.core.errors import SetupError, one_line
from haizen.core.tensors import Shapes, Tensors
from haizen.tasks.config_files import read_config

_USUAL_SHAPE = (1, 3, 224, 224)


def import_mxnet(files: ModelFiles, symbol: str, params: str, shapes: Sequence[Shapes]) -> Imported:
    try:
        weights = read_params(files.path(params).read_bytes())
    except ValueError as error:
        raise SetupError(f"{files.source}: {params} is corrupt: {one_line(error)}") from error
    network = read_config(files, symbol)
    try:
        notes = () if shapes else (guess_note(_USUAL_SHAPE),)
        return Imported(_convert(network, weights, shapes), notes=notes, is_shape_guessed=not shapes)
    except SetupError as error:
        raise SetupError(f"{files.source}: {error}") from error
    except onnx.shape_inference.InferenceError as error:
        cause = one_line(error, 200)
        raise SetupError(
            f"{files.source}: {symbol}, its weights and its input do not fit: {cause}"
        ) from error
    except (LookupError, TypeError, ValueError, SyntaxError, AttributeError) as error:
        cause = f"{type(error).__name__}: {one_line(error)}"
        raise SetupError(f"{files.source}: {symbol} is corrupt or not MXNet's: {cause}") from error


def _entries_of(node: dict[str, Any]) -> list[list[int]]:
    """Returns a node's inputs, each as the position of a node and the number of that node's output."""
    return list(node["inputs"][:1] if node["op"] in TAKE_A_LABEL else node["inputs"])


def _needed(nodes: list[dict[str, Any]], heads: list[int]) -> list[int]:
    """The positions that the outputs depend on. A node always follows those that it reads."""
    needed = set(heads)
    for position in reversed(range(len(nodes))):
        if position in needed:
            needed.update(entry[0] for entry in _entries_of(nodes[position]))
    return sorted(needed)


def _convert(network: dict[str, Any], weights: Tensors, shapes: Sequence[Shapes]) -> onnx.ModelProto:
    nodes, heads = network["nodes"], [head[0] for head in network["heads"]]
    needed = _needed(nodes, heads)
    if unknown := {nodes[position]["op"] for position in needed} - {"null", *OPERATORS}:
        raise SetupError(
            f"haizen does not read MXNet's {', '.join(sorted(unknown))}; export the model to ONNX"
        )
    graph, values = Builder(weights), dict[int, str]()
    for position in needed:
        node = nodes[position]
        if node["op"] == "null":
            values[position] = node["name"]
            continue
        settings = {**node.get("param", {}), **node.get("attr", {}), **node.get("attrs", {})}
        if any(entry[1] for entry in _entries_of(node) + network["heads"]):
            raise SetupError(f"{node['name']} reads a layer's second output, which is not supported")
        layer = Layer(node["name"], [values[entry[0]] for entry in _entries_of(node)], settings)
        try:
            values[position] = OPERATORS[node["op"]](graph, layer)
        except Unsupported as setting:
            raise SetupError(
                f"haizen does not read MXNet's {node['op']} with {setting} ({layer.name})"
            ) from None
        except KeyError as name:
            raise SetupError(f"the .params file has no {name}") from None
    outputs = [f"{nodes[head]['name']}_output" for head in heads]
    graph.nodes += [
        helper.make_node("Identity", [values[h]], [o]) for h, o in zip(heads, outputs, strict=True)
    ]

    made = {name for node in graph.nodes for name in node.output} | {each.name for each in graph.constants}
    read = list(dict.fromkeys(name for node in graph.nodes for name in node.input if name not in made))
    graph.constants += [
        numpy_helper.from_array(weights[n].astype(np.float32), n) for n in read if n in weights
    ]
    built = helper.make_graph(
        graph.nodes,
        "mxnet",
        _inputs([name for name in read if name not in weights], shapes),
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in outputs],
        graph.constants,
    )
    model = helper.make_model(built, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    return onnx.shape_inference.infer_shapes(model, strict_mode=True)


def _inputs(names: list[str], shapes: Sequence[Shapes]) -> list[onnx.ValueInfoProto]:
    """Declares the inputs.

    The batch axis is dynamic, and so is any axis on which the user's shapes differ.
    """
    given = shapes or [{names[0]: _USUAL_SHAPE}]
    if not given[0].keys() <= set(names):
        raise SetupError(
            f"the shapes name {', '.join(map(repr, given[0]))}, but the model takes {names[0]!r}"
        )
    if missing := [name for name in names if name not in given[0]]:
        raise SetupError(f"the .params file has no {missing[0]!r}; if that is an input, give its shape")
    inputs = []
    for name, shape in given[0].items():
        free = varying_axes(given, name)
        axes = [None if axis in free else size for axis, size in enumerate(shape)][1:]
        inputs.append(helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["batch", *axes]))
    return inputs
