"""A batch is as many inputs as it has rows, both to sample and to judge."""

from collections.abc import Sequence

from haizen.core.tensors import Tensors, TensorSpec

_MAX_ROWS = 16  # So that one request cannot be the whole sample.


def rows_of(tensors: Tensors, specs: Sequence[TensorSpec]) -> list[Tensors]:
    """The whole, unless all have a first axis of one size that the graph leaves free."""
    sizes = {array.shape[0] if array.ndim else 0 for array in tensors.values()}
    is_free = all(spec.shape is None or spec.shape[:1] == (None,) for spec in specs)
    if not is_free or len(sizes) != 1 or (count := sizes.pop()) < 2:
        return [tensors]
    return [
        {name: array[at : at + 1] for name, array in tensors.items()} for at in range(min(count, _MAX_ROWS))
    ]
