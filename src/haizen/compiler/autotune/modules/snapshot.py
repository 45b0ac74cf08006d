"""A snapshot of mutable places in memory, and a quick test that none of them has changed."""

import array
import types
from collections.abc import Callable
from itertools import chain
from operator import attrgetter, call, is_
from typing import Any

import numpy as np
import torch

from haizen.compiler.autotune.modules import writes
from haizen.compiler.autotune.modules.aliases import Probe

_version, _address = attrgetter("_version"), torch._C.TensorBase.data_ptr
ABSENT = object()


class Places:
    """The mutable places that a Walk found, grouped by how each is read."""

    def __init__(self) -> None:
        self.containers: list[Any] = []  # Every member of these lists, sets and dictionaries is watched.
        self.entries: list[tuple[Any, Any]] = []  # Each is a dictionary and one key, which may be absent.
        self.getters: list[Callable[[], Any]] = []  # Slots, cells and context variables.
        self.tensors: list[Any] = []  # PyTorch counts the writes to these.
        self.storages: list[Any] = []  # These storages have not been exposed to anything outside PyTorch.
        self.values: list[Any] = []  # Every byte of these arrays is compared.

    def __bool__(self) -> bool:
        return any(vars(self).values())


class Snapshot:
    """The contents of some Places at one moment.

    Objects are compared by identity, since an equal replacement is not watched and could change later.
    """

    def __init__(self, places: Places) -> None:
        self._empty = [each for each in places.containers if not each]
        self._full = [each for each in places.containers if each]
        mappings = [each for each in self._full if isinstance(each, dict | types.MappingProxyType)]
        self._members = [*map(_members_of, self._full)]
        self._keys = mappings
        self._spaces, self._names = [each for each, _ in places.entries], [each for _, each in places.entries]
        self._absent = [ABSENT] * len(self._names)
        self._getters, self._tensors, self._values = places.getters, places.tensors, places.values
        self._versioned = [each for each in places.tensors if not each.is_inference()]
        self._storages = set(places.storages)
        self._objects, self._numbers = self._read_objects(), self._read_numbers()

    def holds(self) -> bool:
        try:
            return (
                not any(self._empty)
                and not writes.is_any_lent(self._storages)
                and self._read_numbers() == self._numbers
                and self._are_the_same(self._read_objects())
            )
        except (RuntimeError, ValueError, TypeError):
            # Another thread is changing a container, or a key cannot be compared.
            return False

    def _are_the_same(self, objects: list[Any]) -> bool:
        return all(map(is_, objects, self._objects)) or all(map(_is_as_good, objects, self._objects))

    def _read_objects(self) -> list[Any]:
        return [
            *chain.from_iterable(self._members),
            *map(dict.get, self._spaces, self._names, self._absent),
            *map(call, self._getters),
        ]

    def _read_numbers(self) -> tuple[Any, ...]:
        return (
            list(map(len, self._full)),
            list(chain.from_iterable(self._keys)),
            list(map(_version, self._versioned)),
            # The addresses are packed, since `aliases` would take a plain int for a raw pointer that the
            # handler keeps.
            array.array("Q", map(_address, self._tensors)),
            b"".join(map(np.ndarray.tobytes, self._values)),
        )


def _is_as_good(new: Any, old: Any) -> bool:
    """Whether a value is unchanged. An equal number or string counts, since handlers often reassign those."""
    return new is old or (type(new) is type(old) and type(old) in (int, float, str, bytes) and new == old)


def _members_of(container: Any) -> Any:
    return container.values() if isinstance(container, dict | types.MappingProxyType) else container


def values_of(tensor: Any) -> Any:
    return tensor.detach().numpy().view(Probe)


def a_few_of(values: Any) -> Any:
    """Returns a view of a few of a weight's values, to compare before each call.

    Some of PyTorch's kernels, such as the fused optimizers, overwrite whole tensors without counting the
    write.
    """
    if values.size <= 8:
        return values
    flat = values.reshape(-1) if values.flags.c_contiguous else values[(0,) * (values.ndim - 1)]
    return flat[len(flat) // 4 :: max(1, len(flat) // 2)]
