"""A module's arguments and answers, taken apart into arrays and put together again."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from haizen.compiler.autotune.modules.places import Place, places_of
from haizen.core.tensors import Array, Tensors

_TENSOR_TYPES = (torch.float32, torch.int64, torch.int32, torch.uint8, torch.bool)
_CONSTANT_TYPES = (type(None), bool, int, float, str)


class LeftAlone(Exception):
    """Raised when a module, or one kind of call to it, must stay on PyTorch. The message says why."""


@dataclass(slots=True)
class Arguments:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    tensors: list[Any]
    # The form describes everything about the call except its tensors' sizes and values. Calls of one form can
    # share a graph.
    form: Hashable

    @classmethod
    def of(cls, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "Arguments":
        tensors: list[Any] = []
        return cls(args, kwargs, tensors, _form_of((args, kwargs), tensors))

    @property
    def shapes(self) -> tuple[tuple[int, ...], ...]:
        return tuple([tuple(tensor.shape) for tensor in self.tensors])

    @property
    def strides(self) -> tuple[tuple[int, ...], ...]:
        return tuple([tensor.stride() for tensor in self.tensors])

    def feeds(self) -> Tensors:
        """Returns the tensors as a graph's feeds. The arrays share the tensors' memory."""
        return {f"input_{number}": each.detach().numpy() for number, each in enumerate(self.tensors)}

    def with_tensors(self, tensors: Sequence[Any]) -> "Arguments":
        others = iter(tensors)
        args, kwargs = _rebuilt((self.args, self.kwargs), others)
        return Arguments(args, kwargs, list(tensors), self.form)

    def copy(self) -> "Arguments":
        with torch.inference_mode(False):
            return self.with_tensors([torch.from_numpy(each.copy()) for each in self.feeds().values()])

    def are_as(self, before: "Arguments") -> bool:
        """Whether a call left its arguments as they were."""
        try:
            now = Arguments.of(self.args, self.kwargs)
        except LeftAlone:
            return False
        return now.form == before.form and all(map(torch.equal, now.tensors, before.tensors))


def _form_of(value: Any, tensors: list[Any]) -> Hashable:
    kind = type(value)
    if kind is torch.Tensor:
        if not value.is_cpu or value.layout is not torch.strided or value.is_nested:
            raise LeftAlone("its inputs are not plain tensors on the CPU")
        if value.dtype not in _TENSOR_TYPES:
            raise LeftAlone(f"it is given {str(value.dtype).removeprefix('torch.')}, and builds are float32")
        tensors.append(value)
        return str(value.dtype), value.ndim
    if kind in _CONSTANT_TYPES:
        return repr(value)
    if kind is tuple or kind is list:
        return kind.__name__, *[_form_of(each, tensors) for each in value]
    if kind is dict and all(type(key) is str for key in value):
        return "dict", *[(key, _form_of(each, tensors)) for key, each in value.items()]
    raise LeftAlone(f"it is given a {kind.__name__}, which a graph cannot take")


def _rebuilt(value: Any, tensors: Any) -> Any:
    if type(value) is dict:
        return {key: _rebuilt(each, tensors) for key, each in value.items()}
    if type(value) in (tuple, list):
        return type(value)([_rebuilt(each, tensors) for each in value])
    return next(tensors) if type(value) is torch.Tensor else value


def are_ordinary(feeds: Tensors) -> bool:
    """Whether the feeds are non-empty, finite and free of negative integers.

    Engines may turn NaN into a number, and count a negative index from the end where PyTorch refuses it.
    """
    for array in feeds.values():
        if not array.size:
            return False
        if array.dtype.kind == "f" and not math.isfinite(np.add.reduce(array, None)):
            return False
        if array.dtype.kind == "i" and array.min() < 0:
            return False
    return True


def masking_in(feeds: Tensors) -> Hashable:
    """Returns which kinds of row each mask has: empty, full or partly filled.

    Attention layers take a different path for each kind.
    """
    masks = [
        each for each in feeds.values() if each.ndim > 1 and each.dtype.kind in "iub" and each.max() <= 1
    ]
    return tuple([frozenset(zip(each.any(-1).flat, each.all(-1).flat, strict=True)) for each in masks])


@dataclass(frozen=True, slots=True)
class Structure:
    """The shape of a module's answer, into which a graph's outputs are filled."""

    structure: Any
    holds_a_tensor: tuple[bool, ...]  # One flag for each leaf. A leaf with no tensor is None.
    needs_gradient: tuple[bool, ...]  # One flag for each tensor.
    places: tuple[Place | None, ...]

    def filled(self, tensors: Sequence[Any]) -> Any:
        if self.holds_a_tensor == (True,) and self.structure.is_leaf():
            return tensors[0]
        given = iter(tensors)
        return pytree.tree_unflatten(
            [next(given) if held else None for held in self.holds_a_tensor], self.structure
        )


def tensors_in(answer: Any) -> list[Any]:
    return [leaf for leaf in pytree.tree_leaves(answer) if leaf is not None]


def taken_apart(answer: Any) -> tuple[Structure, list[Array]]:
    leaves, structure = pytree.tree_flatten(answer)
    tensors = [leaf for leaf in leaves if leaf is not None]
    for leaf in tensors:
        if type(leaf) is not torch.Tensor or leaf.layout is not torch.strided or not leaf.is_cpu:
            raise LeftAlone(f"its answer holds a {type(leaf).__name__}, which a graph cannot give")
        if leaf.dtype not in _TENSOR_TYPES:
            raise LeftAlone(f"it answers in {str(leaf.dtype).removeprefix('torch.')}, and builds are float32")
    if not tensors:
        raise LeftAlone("its answer holds no tensor")
    held, needs = tuple(leaf is not None for leaf in leaves), tuple(each.requires_grad for each in tensors)
    return Structure(structure, held, needs, places_of(tensors)), [each.detach().numpy() for each in tensors]
