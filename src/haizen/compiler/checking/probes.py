"""Synthetic inputs for a bare graph. They show whether float32 builds agree, but cannot judge int8."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence

import numpy as np

from haizen.core.tensors import Array, Shapes, Tensors, TensorSpec
from haizen.tasks.common.images.compiling import made_up_photo
from haizen.tasks.common.text.compiling import SENTENCES

_PROBES_OF_ONE_SHAPE = 4
# This limits the shapes that are tried only for variety. A dynamic batch axis could otherwise get 224 photos.
_MAX_EXTRA_VALUES = 500_000
# Sizes to try on an axis that the graph leaves free.
_FREE_SIZES = (16, 64, 224, 8, 256, 3, 1, 512, 640)
_FREE_IMAGE_SIZES = (224, 64, 256, 512, 640, 32, 3, 1)
# These values are too large for a lookup table, and for the narrower type that an engine may compute in.
_LARGE = {"int32": 2**24 + 1, "uint32": 2**31 + 1, "int64": 2**40 + 1, "uint64": 2**40 + 1}
_LARGE |= {"float16": 60_000, "float32": 2**40, "float64": 2**40}


def tensor_probes(
    specs: Sequence[TensorSpec],
    buckets: Sequence[Shapes],
    runs: Callable[[Tensors], bool],
    as_photos: bool = False,
) -> list[Tensors]:
    """Returns several inputs of one shape, then one for each bucket, another size and a larger batch.

    Only the inputs that the graph runs are kept.
    """
    random = np.random.default_rng(0)

    def made(shapes: Shapes, scale: float = 1) -> Tensors:
        return {spec.name: _values(spec, shapes[spec.name], random, scale, as_photos) for spec in specs}

    found: list[Shapes] = []
    for shapes in _shapes_to_try(specs, buckets):
        is_too_large = sum(map(math.prod, shapes.values())) > _MAX_EXTRA_VALUES
        is_a_batch = any(spec.shape and spec.shape[0] is None and shapes[spec.name][0] > 1 for spec in specs)
        if is_too_large and (found or is_a_batch) and shapes not in buckets:
            continue
        if len(found) < max(len(buckets), 1) + 1 and shapes not in found and runs(made(shapes)):
            found.append(shapes)
    if not found:
        may_take_files = not as_photos and any(spec.holds_bytes for spec in specs)
        return tensor_probes(specs, buckets, runs, as_photos=True) if may_take_files else []
    larger = {
        spec.name: (3, *found[0][spec.name][1:])
        if spec.shape and spec.shape[0] is None
        else found[0][spec.name]
        for spec in specs
    }
    probes = [made(found[0]) for _ in range(_PROBES_OF_ONE_SHAPE)]
    probes += [made(found[0], scale=20), *map(made, found[1:]), made(larger)]
    return [probe for probe in probes if runs(probe)]


def large_value_probes(probe: Tensors, names: Collection[str]) -> list[Tensors]:
    """Returns a probe with huge values for each named input.

    An engine must answer or refuse each of these as the reference does.
    """
    return [
        probe | {name: np.full_like(array, _LARGE[array.dtype.name])}
        for name, array in probe.items()
        if name in names and array.dtype.name in _LARGE
    ]


def _shapes_to_try(specs: Sequence[TensorSpec], buckets: Sequence[Shapes]) -> Iterator[Shapes]:
    yield from buckets
    sizes = _FREE_IMAGE_SIZES if any(len(spec.shape or ()) == 4 for spec in specs) else _FREE_SIZES
    for batch in (1, None):
        for size in sizes:
            yield {
                spec.name: tuple(
                    fixed or (batch if axis == 0 and batch else size)
                    for axis, fixed in enumerate((None, None) if spec.shape is None else spec.shape)
                )
                for spec in specs
            }


def _values(
    spec: TensorSpec, shape: tuple[int, ...], random: np.random.Generator, scale: float, as_photos: bool
) -> Array:
    dtype = np.dtype(spec.dtype)
    values: Array
    if dtype.kind == "f":
        values = random.standard_normal(shape) * scale
    elif dtype.kind == "O":
        values = random.choice(SENTENCES, shape)
        if spec.holds_bytes:
            made = [made_up_photo(random) if as_photos else text.encode() for text in np.ravel(values)]
            return np.array(made, object).reshape(shape)
    else:
        # 0 and 1 are valid as masks and as indices. Bytes are likely pixels.
        values = random.integers(0, np.iinfo(dtype).max if dtype.name in ("uint8", "int8") else 2, shape)
    return np.asarray(values).astype(dtype)
