"""Recognise pictures that are given as [N, C, H, W] to a graph that takes [N, H, W, C]."""

from collections.abc import Sequence

from haizen.core.tensors import TensorSpec

TO_CHANNELS_LAST = (0, 2, 3, 1)


def channels_last(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(shape[axis] for axis in TO_CHANNELS_LAST)


def fits_only_channels_last(spec: TensorSpec, shape: Sequence[int]) -> bool:
    return len(shape) == 4 and not spec.accepts(shape) and spec.accepts(channels_last(shape))
