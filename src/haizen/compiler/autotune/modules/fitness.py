"""Detects behaviour of a module that no graph can reproduce, and that an exporter would silently drop."""

import random
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from haizen.compiler.autotune.modules.calls import LeftAlone, taken_apart
from haizen.tasks.comparator import difference

DEPENDS_ON_DATA = "its control flow depends on its data"
_DIVISIONS = ("div", "floor_divide", "remainder", "fmod")
# The position of each operator's index argument. PyTorch refuses a negative index there, but a graph counts
# it from the end.
_INDEX_OF = {"embedding": 1, "index_select": 2, "gather": 2}


def check_it_is_repeatable(flat: Any, tensors: Sequence[Any]) -> None:
    def generators() -> tuple[Any, ...]:
        of_numpy = np.random.get_state()
        return torch.get_rng_state().tolist(), random.getstate(), of_numpy[1].tolist(), of_numpy[2:]  # type: ignore[index]

    before = generators()
    first, second = ({str(n): each for n, each in enumerate(taken_apart(flat(*tensors))[1])} for _ in "12")
    if generators() != before:
        raise LeftAlone("it draws random numbers" + "; is it in training mode?" * flat.training)
    if difference(second, first):
        raise LeftAlone("it answers the same input differently from one call to the next")


def check_the_operators(model: Any) -> None:
    """Raises LeftAlone if the exported ONNX model has an operator that would not answer as PyTorch does."""
    nodes = [node for graph in (model.graph, *model.functions) for node in _nodes_in(graph)]
    used = {name for node in nodes for name in node.input} | {each.name for each in model.graph.output}
    for node in nodes:
        if node.op_type.startswith(("Random", "Bernoulli", "Multinomial")):
            raise LeftAlone("it draws random numbers")
        if node.op_type == "OneHot":
            raise lost_check("one_hot")
        if node.op_type == "TopK" and node.output[1] in used:
            raise LeftAlone(
                "it uses the indices of topk or sort, and a graph orders equal values differently"
            )


def _nodes_in(graph: Any) -> Iterator[Any]:
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from _nodes_in(attribute.g)


class Branches(TorchDispatchMode):  # type: ignore[misc]
    """Raises if a run's control flow depends on its input's values.

    TorchScript's exporter keeps some branches and drops those that raise, so they must be found before the
    export.
    """

    def __init__(self, inputs: Sequence[Any]) -> None:
        super().__init__()
        self._derived = {id(each): each for each in inputs}

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if any(id(each) in self._derived for each in pytree.tree_leaves((args, kwargs))):
            # A size that depends on values may decide a branch too. Indexing always has the dynamic-shape
            # tag, but only indexing by a mask gives such a size.
            is_by_number = function is torch.ops.aten.index.Tensor and not any(map(_is_a_mask, args[1]))
            has_a_free_size = torch.Tag.dynamic_output_shape in function.tags and not is_by_number
            if has_a_free_size or isinstance(result, bool | int | float):
                raise RuntimeError(DEPENDS_ON_DATA)
            self._derived |= {id(each): each for each in pytree.tree_leaves(result) if torch.is_tensor(each)}
        return result


def _is_a_mask(index: Any) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def lost_check(operation: str) -> LeftAlone:
    return LeftAlone(f"PyTorch checks the values that its {operation} is given, and a graph does not")


def check_no_error_is_lost(flat: Any, tensors: Sequence[Any]) -> None:
    with _OneHot():
        flat(*tensors)
    # This is a separate run, because _OneHot turns off PyTorch's fast paths.
    with _CheckedIntegers(tensors) as seen:
        flat(*tensors)
    if seen.operation:
        raise lost_check(seen.operation)


class _OneHot(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.nn.functional.one_hot:
            raise lost_check("one_hot")
        return function(*args, **(kwargs or {}))


class _CheckedIntegers(TorchDispatchMode):  # type: ignore[misc]
    """Follows the inputs to a divisor that may be zero, or to an index that may have become negative."""

    def __init__(self, inputs: Sequence[Any]) -> None:
        super().__init__()
        self._derived = {id(each): each for each in inputs}
        self._lowered: set[int] = set()
        self.operation = ""

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = function(*args, **(kwargs or {})), function.overloadpacket.__name__.rstrip("_")
        # On this path, TransformerEncoder gives zeros for padded positions.
        if name.startswith("_nested_tensor_from_mask"):
            raise LeftAlone(DEPENDS_ON_DATA)
        given = set(map(id, pytree.tree_leaves((args, kwargs))))
        if given.isdisjoint(self._derived):
            return result
        made = [each for each in pytree.tree_leaves(result) if torch.is_tensor(each)]
        whole = {id(each) for each in made if not each.is_floating_point()}
        self._derived |= {id(each): each for each in made}
        if name in ("sub", "rsub", "neg") or (
            given & self._lowered and name not in ("abs", "clamp", "clamp_min")
        ):
            self._lowered |= whole
        if name in _DIVISIONS and whole and id(args[1]) in self._derived:
            self.operation = "division of integers"
        elif name in _INDEX_OF and id(args[_INDEX_OF[name]]) in self._lowered:
            self.operation = name
        return result
