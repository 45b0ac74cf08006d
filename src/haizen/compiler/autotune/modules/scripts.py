"""What a TorchScript module reads and does. Its graphs say so for every input, with no need to run them."""

from collections.abc import Iterator
from typing import Any

import torch

from haizen.compiler.autotune.modules.calls import LeftAlone

# A module may use these `prim` operators, and the `aten` operators that have no side effects.
_STRUCTURE = {
    "Constant", "ConstantChunk", "CreateObject", "DictConstruct", "Enter",
    "EnumName", "EnumValue", "Exit", "GetAttr", "If", "ListConstruct", "ListUnpack", "Loop",
    "ModuleContainerIndex", "NumToTensor", "RaiseException", "SetAttr", "TupleConstruct", "TupleIndex",
    "TupleSlice", "TupleUnpack", "Uninitialized", "abs", "data", "device", "dtype", "is_cpu", "is_cuda",
    "is_nested", "isinstance", "layout", "max", "min", "requires_grad", "shape", "tolist", "type",
    "unchecked_cast", "unchecked_unwrap_optional",
}  # fmt: skip
_NOT_ARITHMETIC = {"save", "from_file", "_print", "manual_seed", "backward"}


def attributes_of(module: Any) -> list[tuple[str, Any]]:
    """Returns the attributes of the module and its submodules.

    Lists and dictionaries are returned as copies, so Python cannot change them in place.
    """
    named = torch._C._jit_debug_module_iterators(module._c)["named_attributes_r"]
    return [(name, value) for name, value in named if not isinstance(value, torch._C.ScriptModule)]


def is_scripted(forward: Any) -> bool:
    return isinstance(forward, torch._C.ScriptMethod)


def constants_in(graph: Any) -> Iterator[Any]:
    for node in graph.findAllNodes("prim::Constant"):
        if node.hasAttribute("value") and node.kindOf("value") == "t":
            yield node.t("value")


def check_it_keeps_its_attributes(module: Any) -> None:
    """Raises LeftAlone if any method of the module or its submodules changes an attribute.

    The handler may call any of those methods, and such a write would not be detected.
    """
    graphs = [
        part._c._get_method(name).graph for part in module.modules() for name in part._c._method_names()
    ]
    for node in (node for graph in graphs for node in _nodes_in(graph)):
        if node.kind() == "prim::SetAttr" or _writes_to_its_own_container(node):
            raise LeftAlone("it changes its own attributes")


def check_it_only_computes(graph: Any) -> None:
    for node in _nodes_in(graph):
        space, _, name = node.kind().partition("::")
        if not (name in _STRUCTURE if space == "prim" else space == "aten" and name not in _NOT_ARITHMETIC):
            raise LeftAlone(f"it calls {node.kind()}, which may read or change more than its arguments")


def is_stateless(module: Any) -> bool:
    """Whether the module is TorchScript whose calls change nothing that it holds, so they may overlap."""
    if not isinstance(module, torch.jit.ScriptModule) or not hasattr(module, "forward"):
        return False
    if module._forward_hooks or module._forward_pre_hooks:
        return False
    graph = module.inlined_graph
    try:
        check_it_keeps_its_attributes(module)
        check_it_only_computes(graph)
    except LeftAlone:
        return False
    # PyTorch's alias analysis follows a tensor through views, containers and branches.
    aliases = graph.alias_db()
    held = (node.output() for node in _nodes_in(graph) if node.kind() in ("prim::GetAttr", "prim::Constant"))
    return not any(map(aliases.has_writers, held))


def _nodes_in(block: Any) -> Iterator[Any]:
    for node in block.nodes():
        yield node
        for inner in node.blocks():
            yield from _nodes_in(inner)


def _is_an_attribute(value: Any) -> bool:
    """Whether a graph's value is the module itself, or may be something that the module holds."""
    node = value.node()
    if node.kind() in ("prim::GetAttr", "aten::__getitem__", "prim::unchecked_cast", "prim::TupleIndex"):
        return _is_an_attribute(next(node.inputs()))
    return bool(node.kind() == "prim::Param" and value.type().kind() == "ClassType")


def _writes_to_its_own_container(node: Any) -> bool:
    """Whether a node changes a list or dictionary of the module.

    PyTorch counts the writes to a tensor, but not to these. An operator's schema marks a write with `!`.
    """
    first = next(node.inputs(), None)
    is_a_container = first is not None and first.type().kind() in ("ListType", "DictType")
    return is_a_container and "!" in node.schema() and _is_an_attribute(first)
