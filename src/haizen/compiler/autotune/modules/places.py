"""The memory layout of an answer's tensors, on which a handler's `view` or in-place write depends."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from haizen.core.tensors import Array


@dataclass(frozen=True, slots=True)
class Place:
    """A tensor's position in its storage. The storage's size, the offset and the strides are in bytes."""

    storage: int
    storage_size: int
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


def storages_of(tensors: Iterable[Any]) -> list[int]:
    return [each.untyped_storage().data_ptr() for each in tensors]


def places_of(tensors: Sequence[Any]) -> tuple[Place | None, ...]:
    """Returns each tensor's Place, or None if it is contiguous and unshared, as a build's outputs are."""
    storages = storages_of(tensors)
    users = Counter(storages)

    def place(tensor: Any, storage: int) -> Place | None:
        if not tensor.numel() or (tensor.is_contiguous() and users[storage] == 1):
            return None
        size, item = tensor.untyped_storage().nbytes(), tensor.element_size()
        strides = tuple(item * each for each in tensor.stride())
        number = storages.index(storage)
        return Place(number, size, item * tensor.storage_offset(), tuple(tensor.shape), strides)

    return tuple(map(place, tensors, storages))


def laid_out(arrays: Iterable[Array], places: Sequence[Place | None]) -> list[Array]:
    """Copies the arrays into their places. Raises ValueError if an array's shape differs from its place's."""
    storages: dict[int, Array] = {}
    placed = []
    for array, place in zip(arrays, places, strict=True):
        if place is None:
            placed.append(np.asarray(array, order="C"))
            continue
        if array.shape != place.shape:
            raise ValueError("its shape depends on its data")
        if place.storage not in storages:
            storages[place.storage] = np.zeros(place.storage_size, np.uint8)
        placed.append(
            np.ndarray(place.shape, array.dtype, storages[place.storage], place.offset, place.strides)
        )
        placed[-1][...] = array
    return placed
