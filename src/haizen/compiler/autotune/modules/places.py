"""Where an answer's tensors lie in memory. A handler's `view`, or its write to one of them, depends on it."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from haizen.core.tensors import Array


@dataclass(frozen=True, slots=True)
class Place:
    """In bytes."""

    storage: int
    storage_size: int
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


def storages_of(tensors: Iterable[Any]) -> list[int]:
    return [each.untyped_storage().data_ptr() for each in tensors]


def places_of(tensors: Sequence[Any]) -> tuple[Place | None, ...]:
    """None for one that is contiguous and shares nothing, as a build's are."""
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
    """Raises ValueError if an array has not the shape of its place."""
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
