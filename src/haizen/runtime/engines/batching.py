"""Join several instances into one run of a graph, pad it to a bucket, and split the outputs again."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Protocol

import numpy as np

from haizen.core.errors import ModelError
from haizen.core.tensors import Array, Shapes, Tensors
from haizen.runtime.spreading import spread
from haizen.serialization.progress import report_progress

# Sequences within this many tokens of each other share a run.
_LENGTH_STEP = 16
_MASK = "attention_mask"


class Runs(Protocol):
    buckets: list[Shapes]

    def run(self, feeds: Tensors, alone: bool = True) -> Tensors: ...


class Batcher:
    """Runs instances in batches. `max_batch` may exceed 1 only if the graph's rows cannot affect each other.

    `padding` gives each input's fill value, for a task whose second axis may be padded. `row_by_row` is for a
    build that mixes rows although its model does not: even the rows of one instance then run singly. With
    `splits`, an instance that has more rows than `max_batch` is split over several runs. If it also has an
    attention mask, only rows of like lengths share a run, and a row that runs alone is not padded.
    """

    def __init__(
        self,
        runner: Runs,
        max_batch: int = 1,
        padding: Mapping[str, int] | None = None,
        row_by_row: bool = False,
        splits: bool = False,
    ) -> None:
        self._most_rows = 1 if row_by_row else max_batch if splits else None
        self._splits, self._trims = splits, splits and _MASK in (padding or ())
        self._runner = runner
        self._max_batch = max_batch
        self._padding = padding
        self._buckets = sorted(runner.buckets, key=lambda shapes: [shape[::-1] for shape in shapes.values()])

    def groups(self, instances: Sequence[Tensors]) -> Iterator[list[int]]:
        """The positions of the instances that can run together."""
        if self._max_batch == 1 or len(instances) == 1:
            yield from ([position] for position in range(len(instances)))
            return
        open_groups: dict[object, tuple[list[int], int]] = {}
        for position, feeds in enumerate(instances):
            rows = _rows(feeds)
            if not rows or rows >= self._max_batch or self._is_ragged(feeds):
                yield [position]
                continue
            key = self._key(feeds)
            group, held = open_groups.get(key) or ([], 0)
            if held + rows > self._max_batch:
                yield group
                group, held = [], 0
            group.append(position)
            open_groups[key] = group, held + rows
        yield from (group for group, _ in open_groups.values())

    def joins_rows(self, instances: Sequence[Tensors]) -> bool:
        """Whether any run of these instances holds rows that a maximum batch of 1 would run apart."""
        if any(group[1:] for group in self.groups(instances)):
            return True
        return self._splits and any(len(rows) > 1 for feeds in instances for rows in self._parts(feeds))

    def _is_ragged(self, feeds: Tensors) -> bool:
        return self._trims and len(feeds[_MASK]) > 1 and bool(np.ptp(_lengths(feeds) // _LENGTH_STEP))

    def _key(self, feeds: Tensors) -> object:
        if self._padding:
            return _first(feeds).shape[1] // _LENGTH_STEP
        return tuple([array.shape[1:] for array in feeds.values()])

    def run(self, group: Sequence[Tensors], alone: bool) -> list[Tensors]:
        """Each instance's outputs. Any padding of the second axis is left for the task to cut."""
        if self._most_rows and (
            _rows(group[0]) > self._most_rows or (len(group) == 1 and self._is_ragged(group[0]))
        ):
            return [self._run_in_parts(group[0], alone)]
        if len(group) == 1 and self._max_batch == 1 and not self._padding:
            return [self._runner.run(group[0], alone)]
        rows = [_rows(feeds) for feeds in group]
        if not all(rows):
            return [self._runner.run(feeds, alone) for feeds in group]
        total, length = self._padded_size(group, sum(rows))
        joined = {name: self._join(name, group, total - sum(rows), length) for name in group[0]}
        outputs = self._runner.run(joined, alone)
        if rows == [total]:
            return [outputs]
        for name, array in outputs.items():
            if array.shape[:1] != (total,):
                raise ModelError(f"output {name!r} has shape {list(array.shape)} for a batch of {total}")
        split, start = [], 0
        for count in rows:
            split.append({name: array[start : start + count] for name, array in outputs.items()})
            start += count
        return split

    def _parts(self, feeds: Tensors) -> list[Array]:
        """Returns the positions of the rows of each run that one instance needs."""
        alike, size = [np.arange(_rows(feeds))], self._most_rows or 1
        if self._trims:
            order = np.argsort(lengths := _lengths(feeds), kind="stable")
            alike = np.split(order, np.flatnonzero(np.diff(lengths[order] // _LENGTH_STEP)) + 1)
        return [rows[start : start + size] for rows in alike for start in range(0, len(rows), size)]

    def _run_in_parts(self, feeds: Tensors, alone: bool) -> Tensors:
        def run(rows: Array, alone: bool) -> Tensors:
            report_progress()
            part = {name: array[rows] for name, array in feeds.items()}
            if self._trims:
                length = _lengths(part).max()
                part = {name: np.ascontiguousarray(array[:, :length]) for name, array in part.items()}
            return self.run([part], alone)[0]

        def size_of(rows: Array) -> int:
            return int(feeds[_MASK][rows].sum()) if self._trims else len(rows)

        parts = self._parts(feeds)
        outputs = spread(run, parts, alone, size_of)
        joined = {
            name: _concatenated([each[name] for each in outputs], bool(self._padding)) for name in outputs[0]
        }
        places = np.argsort(np.concatenate(parts))
        return {name: array[places] for name, array in joined.items()} if self._trims else joined

    def _padded_size(self, group: Sequence[Tensors], rows: int) -> tuple[int, int | None]:
        """The rows and sequence length of the smallest bucket that fits, or else of the group itself."""
        length = max(_first(feeds).shape[1] for feeds in group) if self._padding else None
        for shapes in self._buckets:
            shape = next(iter(shapes.values()))
            if not shape or not rows <= shape[0] <= max(rows, self._max_batch):
                continue
            if length is None and all(
                shapes[name][1:] == array.shape[1:] for name, array in group[0].items()
            ):
                return shape[0], None
            if length is not None and shape[1] >= length:
                return shape[0], shape[1]
        return rows, length

    def _join(self, name: str, group: Sequence[Tensors], spare_rows: int, length: int | None) -> Array:
        arrays = [feeds[name] for feeds in group]
        # Copies of a real row are valid input for any graph, which zeros are not.
        arrays += [arrays[0][:1]] * spare_rows
        if self._padding and length is not None:
            return _padded_together(arrays, length, self._padding[name])
        return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)


def _concatenated(arrays: list[Array], is_padded: bool) -> Array:
    if is_padded and arrays[0].ndim > 1:  # The parts may have run at different lengths.
        return _padded_together(arrays, max(array.shape[1] for array in arrays), 0)
    return np.concatenate(arrays)


def _lengths(feeds: Tensors) -> Array:
    """Returns each row's length without the padding at its end."""
    mask = feeds[_MASK]
    return np.asarray(mask.shape[1] - (mask[:, ::-1] != 0).argmax(axis=1))


def _first(feeds: Tensors) -> Array:
    return next(iter(feeds.values()))


def _rows(feeds: Tensors) -> int:
    """The size of the first axis if all inputs share it, and otherwise 0."""
    rows = 0
    for array in feeds.values():
        if not array.ndim or not (own := len(array)) or rows not in (0, own):
            return 0
        rows = own
    return rows


def _padded_together(arrays: Sequence[Array], length: int, filler: int) -> Array:
    first, start = arrays[0], 0
    if len(arrays) == 1 and first.shape[1] == length:
        return first
    padded = np.full((sum(map(len, arrays)), length, *first.shape[2:]), filler, first.dtype)
    for array in arrays:
        padded[start : start + len(array), : array.shape[1]] = array
        start += len(array)
    return padded
