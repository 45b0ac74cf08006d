"""Cut out a signature's numeric middle, which other engines can run, from its strings, tables and loops."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from haizen.compiler.rewrites.tensorflow_inlining import with_functions_inlined
from haizen.core.predictor import Signature
from haizen.runtime.engines.tensorflow import SavedModel, library
from haizen.runtime.engines.wired import Pairs

HEAVY = {
    "Conv2D", "Conv3D", "DepthwiseConv2dNative", "Conv2DBackpropInput", "MatMul", "BatchMatMul",
    "BatchMatMulV2", "BatchMatMulV3", "Einsum",
}  # fmt: skip
_CONTROL_FLOW = {
    "While", "StatelessWhile", "If", "StatelessIf", "Case", "StatelessCase", "PartitionedCall", "Switch",
    "Merge", "Enter", "Exit", "NextIteration", "LoopCond", "CheckNumerics", "EnsureShape",
}  # fmt: skip
_ASSERTIONS = ("Assert", "CheckNumerics")


class NothingToCut(Exception):
    pass


@dataclass(frozen=True)
class Cut:
    middle: Any  # `middle` and `rest` are GraphDefs.
    rest: Any
    inputs: Pairs  # A tensor's name in the middle, and in the rest.
    outputs: Pairs
    assertions: tuple[str, ...]


def cut(model: SavedModel, signature: Signature) -> Cut:
    tf = library()
    whole = with_functions_inlined(model.meta_graph, signature)
    with tf.Graph().as_default() as graph:
        tf.import_graph_def(whole, name="")
    inputs, outputs = (
        {graph.get_tensor_by_name(spec.node).op for spec in side}
        for side in (signature.inputs, signature.outputs)
    )
    live = _reach(inputs, _readers)
    middle = _middle_of(live, inputs | outputs)
    order = [each for each in graph.get_operations() if each in middle]
    taken = _distinct(tensor for each in order for tensor in each.inputs if tensor.op not in middle)
    given = [t for each in order for t in each.outputs if not middle.issuperset(t.consumers())]
    entering = {tensor.name: f"in_{n}" for n, tensor in enumerate(t for t in taken if t.op in live)}
    leaving = {tensor.name: f"haizen_middle_{n}" for n, tensor in enumerate(given)}

    fixed = [tensor.name for tensor in taken if tensor.op not in live]
    prefix = model.add(whole)
    values = model.session.run([prefix + name for name in fixed])
    with tf.Graph().as_default() as inner:
        for name, placeholder in entering.items():
            _placeholder_like(graph.get_tensor_by_name(name), placeholder)
        constants = {name: tf.constant(value).op.name for name, value in zip(fixed, values, strict=True)}
    middle_def = inner.as_graph_def()
    renamed = entering | constants
    for each in order:
        node = middle_def.node.add(name=f"m/{each.name}", op=each.type)
        node.input.extend(renamed.get(tensor.name) or f"m/{tensor.name}" for tensor in each.inputs)
        for key, value in each.node_def.attr.items():
            if not key.startswith("_"):
                node.attr[key].CopyFrom(value)
        if each.type.startswith("Resize") and each.inputs[0].dtype != each.outputs[0].dtype:
            _cast_first_input(middle_def, node, each.outputs[0].dtype.as_datatype_enum)
    for number, tensor in enumerate(given):
        node = middle_def.node.add(name=f"out_{number}", op="Identity", input=[f"m/{tensor.name}"])
        node.attr["T"].type = tensor.dtype.as_datatype_enum

    return Cut(
        middle_def,
        _rest_of(whole, {each.name for each in middle}, leaving, graph),
        tuple((f"{placeholder}:0", name) for name, placeholder in entering.items()),
        tuple((f"out_{number}:0", f"{name}:0") for number, name in enumerate(leaving.values())),
        tuple(sorted(each.name for each in live if each.type in _ASSERTIONS and not _is_in_a_loop(each))),
    )


def _cast_first_input(graph_def: Any, node: Any, dtype: int) -> None:
    """Casts a resize's input to its output type. TensorFlow resizes bytes into floats, but ONNX does not."""
    cast = graph_def.node.add(name=f"{node.name}/cast", op="Cast", input=node.input[:1])
    cast.attr["SrcT"].type, cast.attr["DstT"].type = node.attr["T"].type, dtype
    node.input[0], node.attr["T"].type = cast.name, dtype


def _middle_of(live: set[Any], ends: set[Any]) -> set[Any]:
    """The heavy operations that can run in one stretch, and the plain arithmetic that leads to them."""
    foreign = {each for each in live if not _is_arithmetic(each)}
    heavy = {each for each in live - foreign - ends if each.type in HEAVY and not _is_in_a_loop(each)}
    late = (foreign | ends) & _reach(heavy, _readers)
    before = _reach((foreign | ends) - _reach(heavy, _readers), _sources)
    heavy -= _reach(late, _readers)
    if not heavy:
        raise NothingToCut
    return (_reach(heavy, _sources) & live) - before


def _is_arithmetic(operation: Any) -> bool:
    if operation.type in _CONTROL_FLOW or operation.op_def.is_stateful:
        return False
    types = [tensor.dtype for tensor in (*operation.inputs, *operation.outputs)]
    return all(each.is_floating or each.is_integer or each.is_bool for each in types)


def _is_in_a_loop(operation: Any) -> bool:
    """Whether an operation is inside a loop or a branch, where its tensors have no single value to fetch."""
    outside = _reach([operation], lambda each: () if each.type in ("Exit", "Merge") else _sources(each))
    return any(each.type in ("Switch", "Enter") for each in outside)


def _readers(operation: Any) -> Iterable[Any]:
    return (reader for tensor in operation.outputs for reader in tensor.consumers())


def _sources(operation: Any) -> Iterable[Any]:
    return (tensor.op for tensor in operation.inputs)


def _reach(start: Iterable[Any], neighbours: Callable[[Any], Iterable[Any]]) -> set[Any]:
    found = set(start)
    waiting = list(found)
    while waiting:
        new = set(neighbours(waiting.pop())) - found
        found |= new
        waiting += new
    return found


def _distinct(tensors: Iterable[Any]) -> list[Any]:
    return list({tensor.name: tensor for tensor in tensors}.values())


def _placeholder_like(tensor: Any, name: str) -> Any:
    return library().compat.v1.placeholder(tensor.dtype, tensor.shape, name)


def _rest_of(whole: Any, removed: set[str], placeholders: dict[str, str], graph: Any) -> Any:
    tf = library()
    with tf.Graph().as_default() as stand_ins:
        for name, placeholder in placeholders.items():
            _placeholder_like(graph.get_tensor_by_name(name), placeholder)
    rest = stand_ins.as_graph_def()
    rest.library.CopyFrom(whole.library)
    rest.versions.CopyFrom(whole.versions)
    for original in whole.node:
        if original.name not in removed:
            node = rest.node.add()
            node.CopyFrom(original)
            node.input[:] = [
                placeholders.get(name if ":" in name else f"{name}:0", name)
                for name in original.input
                if not (name.startswith("^") and name[1:] in removed)
            ]
    return rest
