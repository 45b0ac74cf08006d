"""Splits a batch into rows, so that each row counts as one input for sampling and for judging."""

from collections.abc import Sequence

from haizen.core.tensors import Tensors, TensorSpec

_MAX_ROWS = 16  # The limit keeps one request from being the whole sample.


def rows_of(tensors: Tensors, specs: Sequence[TensorSpec]) -> list[Tensors]:
    """Returns a batch's rows, or the whole batch if its tensors do not share a dynamic first axis."""
    sizes = {array.shape[0] if array.ndim else 0 for array in tensors.values()}
    is_free = all(spec.shape is None or spec.shape[:1] == (None,) for spec in specs)
    if not is_free or len(sizes) != 1 or (count := sizes.pop()) < 2:
        return [tensors]
    return [
        {name: array[at : at + 1] for name, array in tensors.items()} for at in range(min(count, _MAX_ROWS))
    ]
