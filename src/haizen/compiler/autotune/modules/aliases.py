"""Finds other objects in this process that point into a module's weights and could write to them unseen."""

import bisect
import ctypes
import gc
import mmap
import sys
import types
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

import numpy as np
import torch

from haizen.compiler.autotune.modules import writes

_BUFFERS = (memoryview, bytearray, mmap.mmap, ctypes.Array)
_POINTERS = (ctypes.c_void_p, ctypes._Pointer)
_LEAVES = {str, bytes, float, bool, type(None), types.CodeType}


class Probe(np.ndarray):
    """haizen's own view of a weight. Nothing is written through it, so it does not count as an alias."""


def other_tensors_on(storages: Sequence[Any]) -> list[Any]:
    """Returns all tensors on these storages, and marks as lent any storage that something else points into.

    That may be an array, a buffer, a pointer or another storage. This scans the whole heap once. From then
    on, the `writes` module sees each new view as it is made.
    """
    by_kind, wanted = _heap_by_kind(), set(storages)
    ordered = sorted((each for each in wanted if each.nbytes()), key=lambda each: each.data_ptr())
    starts = [each.data_ptr() for each in ordered]
    ends = [start + each.nbytes() for start, each in zip(starts, ordered, strict=True)]
    tensors = [each for kind, found in by_kind.items() if issubclass(kind, torch.Tensor) for each in found]
    for start, end in chain(_spans(by_kind, min(starts, default=0)), _spans_of_borrowers(tensors, wanted)):
        for place in range(bisect.bisect_right(ends, start), bisect.bisect_left(starts, end)):
            writes.lend(ordered[place])
    return [each for each in tensors if writes.storage_of(each) in wanted]


def _heap_by_kind() -> dict[type, list[Any]]:
    """Returns every reachable object, grouped by type.

    It follows references itself, because `gc.get_objects` lists neither frozen objects nor NumPy arrays.
    """
    level: list[Any] = [sys.modules]
    for frame in sys._current_frames().values():
        while frame := frame.f_back:  # type: ignore[assignment]
            level += frame.f_locals.values()
    seen: dict[int, Any] = {}
    by_kind: dict[type, list[Any]] = defaultdict(list)
    while level:
        fresh = []
        for each in level:
            if (kind := type(each)) not in _LEAVES and id(each) not in seen:
                seen[id(each)] = each
                by_kind[kind].append(each)
                if kind is not types.FunctionType or each.__closure__ or each.__defaults__:
                    fresh.append(each)
        level = gc.get_referents(*fresh)
    return by_kind


def _spans(by_kind: dict[type, list[Any]], lowest: int) -> Iterator[tuple[int, int]]:
    yield from ((each, each + 1) for each in by_kind[int] if each >= lowest)
    for kind, found in by_kind.items():
        if issubclass(kind, np.ndarray) and kind is not Probe:
            yield from map(np.lib.array_utils.byte_bounds, found)
        elif issubclass(kind, _POINTERS):
            addresses = (ctypes.c_void_p.from_buffer(each).value or 0 for each in found)
            yield from ((each, each + 1) for each in addresses)
        elif issubclass(kind, _BUFFERS):
            yield from filter(None, map(_span_of_a_buffer, found))


def _spans_of_borrowers(tensors: list[Any], wanted: set[Any]) -> Iterator[tuple[int, int]]:
    """Yields the address ranges of the other tensors' storages.

    A tensor that came through NumPy or DLPack has its own storage object, but may share a weight's memory.
    """
    for storage in set(map(writes.storage_of, tensors)) - wanted - {None}:
        with suppress(RuntimeError):  # A fake tensor has no memory.
            if storage.device.type == "cpu" and storage.nbytes():
                yield storage.data_ptr(), storage.data_ptr() + storage.nbytes()


def _span_of_a_buffer(buffer: Any) -> tuple[int, int] | None:
    try:
        view = np.asarray(memoryview(buffer))
    except (ValueError, TypeError, NotImplementedError):  # The buffer is closed, or does not hold numbers.
        return None
    return np.lib.array_utils.byte_bounds(view) if view.flags.writeable else None
