"""Put the reshapes that a folder's config.pbtxt asks for into the graph, so that every route has them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from haizen.compiler.importers.base import Imported, Recipe
from haizen.core.errors import SetupError
from haizen.core.reshapes import Reshape
from haizen.core.tensors import Shapes

if TYPE_CHECKING:
    import onnx


def with_reshapes(recipe: Recipe, reshapes: Sequence[Reshape]) -> Recipe:
    """Returns a recipe that also applies the reshapes. `recipe` must be that of a bare ONNX file."""

    def convert(shapes: Sequence[Shapes]) -> Imported:
        imported = recipe.convert(shapes)
        assert isinstance(imported, Imported)
        for each in reshapes:
            _reshape(imported.graph.graph, each)
        return imported

    return (
        replace(recipe, convert=convert, depends_on=(*recipe.depends_on, repr(reshapes)))
        if reshapes
        else recipe
    )


def _reshape(graph: "onnx.GraphProto", reshape: Reshape) -> None:
    from onnx import helper

    name, side = reshape.name, "input" if reshape.is_an_input else "output"
    ends = {each.name: each for each in getattr(graph, side)}
    if name not in ends:
        raise SetupError(
            f"config.pbtxt reshapes the {side} {name!r}, and the graph has only {', '.join(ends)}"
        )
    kind = ends[name].type.tensor_type
    own = [each.dim_value or -1 for each in kind.shape.dim] if kind.HasField("shape") else list(reshape.inner)
    pairs = list(zip(own, reshape.inner, strict=False))
    if len(own) != len(reshape.inner) or any(
        has > 0 and wanted > 0 and has != wanted for has, wanted in pairs
    ):
        raise SetupError(f"config.pbtxt reshapes {name!r} to {list(reshape.inner)}, and the graph's is {own}")
    # A dynamic axis keeps the name or size that the graph gives it.
    free = iter([each.dim_value or each.dim_param or None for each in _free_axes(kind, reshape.inner)])
    shape = [next(free, None) if size == -1 else size for size in reshape.outer]

    inner = f"{name}/in the graph as {side}"
    _rename(graph, name, inner)
    if reshape.is_an_input:
        nodes = [*_reshaping(name, reshape.outer, inner, reshape.inner), *graph.node]
    else:
        nodes = [*graph.node, *_reshaping(inner, reshape.inner, name, reshape.outer)]
    graph.ClearField("node")
    graph.node.extend(nodes)
    ends[name].CopyFrom(helper.make_tensor_value_info(name, kind.elem_type, shape))


def _free_axes(
    kind: "onnx.TypeProto.Tensor", shape: Sequence[int]
) -> list["onnx.TensorShapeProto.Dimension"]:
    return [axis for axis, size in zip(kind.shape.dim, shape, strict=False) if size == -1]


def _reshaping(source: str, old: Sequence[int], target: str, new: Sequence[int]) -> list["onnx.NodeProto"]:
    from onnx import TensorProto, helper

    def constant(name: str, values: Sequence[int]) -> "onnx.NodeProto":
        value = helper.make_tensor(name, TensorProto.INT64, [len(values)], values)
        return helper.make_node("Constant", [], [name], value=value)

    sizes, given, known, choices, picks = (
        f"{target}/{each}" for each in ("new", "old", "known", "all", "picks")
    )
    last = helper.make_node("Reshape", [source, sizes], [target])
    if new.count(-1) < 2:
        return [constant(sizes, new), last]
    # Reshape infers only one size, so each is picked from the source's own sizes or from the known ones.
    free = iter([axis for axis, size in enumerate(old) if size == -1])
    return [
        helper.make_node("Shape", [source], [given]),
        constant(known, new),
        helper.make_node("Concat", [given, known], [choices], axis=0),
        constant(picks, [next(free) if size == -1 else len(old) + axis for axis, size in enumerate(new)]),
        helper.make_node("Gather", [choices, picks], [sizes]),
        last,
    ]


def _rename(graph: "onnx.GraphProto", old: str, new: str) -> None:
    """Renames a tensor wherever a node writes or reads it, also in the bodies of loops and branches."""
    for each in graph.value_info:
        each.name = new if each.name == old else each.name
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = [new if each == old else each for each in names]
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _rename(attribute.g, old, new)
