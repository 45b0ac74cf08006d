"""Large JSON arrays of numbers, read a piece at a time. As lists they would take 30 times their size."""

import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from haizen.core.errors import BadInput
from haizen.core.settings import MAX_RANK
from haizen.core.tensors import Array
from haizen.serialization.progress import report_progress
from haizen.serialization.text import parse_json

_PIECE_BYTES = 1 << 18
_LEAST_BYTES = 128  # A shorter array is cheap enough to parse as a list.
# This matches brackets, numbers, literals such as true and NaN, and the strings that spell numbers.
_ARRAY = rb'(\[(?:[][\s\d,.+\-eENaIfinytrusl]++|"(?:NaN|-?Infinity)")*+)'
# The lookbehind finds a key's closing quote: an opening or escaped quote follows one of those characters.
_AFTER_A_KEY = re.compile(rb'"(?<=[^\s\\,:\[{]")\s*+:\s*+' + _ARRAY)
_WHOLE_BODY = re.compile(rb"\s*+" + _ARRAY + rb"\Z")
_DIGIT_OR_BOOLEAN = re.compile(rb"[\de]")
_OPENING, _SEPARATOR = re.compile(rb"\s*\["), re.compile(rb"\s*[,\]]")

Convert = Callable[[list[Any]], Array]


class JsonArray:
    """Nested lists that are still text, in place within their body."""

    __slots__ = ("data", "end", "start")

    def __init__(self, data: bytes, start: int, end: int) -> None:
        self.data, self.start, self.end = data, start, end

    def __str__(self) -> str:
        return "a list of numbers"

    def tolist(self) -> Any:
        return parse_json(self.data[self.start : self.end])

    def holds_any(self, characters: bytes) -> bool:
        return any(self.data.find(each, self.start, self.end) >= 0 for each in characters)

    def read(self, convert: Convert) -> Array:
        """Parses the array, and raises ValueError if it is ragged.

        `convert` turns a list of items into an array, and must always give the same dtype.
        """
        if self.end - self.start <= _PIECE_BYTES:
            return convert(self.tolist())
        reader = _Reader(self, convert)
        shape, end = reader.items_from(self.start + 1, 1)
        if end != self.end:
            raise _invalid(end)
        return reader.values.reshape(shape)


def find_arrays(data: bytes) -> Iterator[JsonArray]:
    """Yields the long arrays of numbers that are either the whole body or the value of a key."""
    whole = _WHOLE_BODY.match(data)
    for found in [whole] if whole else _AFTER_A_KEY.finditer(data):
        start, end = found.start(1), data.rfind(b"]", *found.span(1)) + 1
        if end - start >= _LEAST_BYTES and _DIGIT_OR_BOOLEAN.search(data, start, end):
            report_progress()
            if data.count(b"[", start, end) == data.count(b"]", start, end):
                yield JsonArray(data, start, end)


class _Reader:
    """Splits an array into pieces. The JSON parser reads each piece, and so does all the validation."""

    def __init__(self, array: JsonArray, convert: Convert) -> None:
        self._data, self._end, self._convert = array.data, array.end, convert
        self.values = np.empty(array.data.count(b",", array.start, array.end) + 1, convert([]).dtype)
        self._filled = 0

    def items_from(self, start: int, depth: int) -> tuple[tuple[int, ...], int]:
        """Reads the list whose items begin at `start`. Returns its shape and the position after it."""
        if depth > MAX_RANK:
            raise BadInput(f"an array is nested more than {MAX_RANK} deep")
        count, item_shape = 0, None
        while True:
            report_progress()
            stop = self._end_of_a_piece(start)
            shape, stop = self._long_item(start, depth) if stop < 0 else (self._piece(start, stop), stop)
            if count and shape[1:] != item_shape:
                raise ValueError("ragged")
            count, item_shape, start = count + shape[0], shape[1:], stop + 1
            if self._data[stop] == ord("]"):
                return (count, *item_shape), start

    def _end_of_a_piece(self, start: int) -> int:
        """Returns the position of this list's closing bracket, or its last comma within reach, or -1."""
        window = np.frombuffer(self._data, np.uint8, min(_PIECE_BYTES, self._end - start), start)
        brackets = np.flatnonzero((window == ord("[")) | (window == ord("]")))
        depths = np.cumsum(np.where(window[brackets] == ord("["), 1, -1))
        if (closing := brackets[depths < 0]).size:
            return start + int(closing[0])
        # This list's own commas lie before the first item's opening bracket, or after an item's closing one.
        edges = [*(start + brackets).tolist(), start + len(window)]
        for place in np.flatnonzero(depths == 0)[::-1][:2].tolist():
            if (comma := self._data.rfind(b",", edges[place], edges[place + 1])) >= 0:
                return comma
        return self._data.rfind(b",", start, edges[0])

    def _piece(self, start: int, stop: int) -> tuple[int, ...]:
        try:
            items = parse_json(b"[%s]" % self._data[start:stop])
        except BadInput:
            raise _invalid(start) from None
        if not items:
            raise _invalid(start)
        array = self._convert(items)
        self.values[self._filled : self._filled + array.size] = array.ravel()
        self._filled += array.size
        return array.shape

    def _long_item(self, start: int, depth: int) -> tuple[tuple[int, ...], int]:
        if not (opening := _OPENING.match(self._data, start, self._end)):
            raise _invalid(start)
        shape, end = self.items_from(opening.end(), depth + 1)
        if not (separator := _SEPARATOR.match(self._data, end, self._end)):
            raise _invalid(end)
        return (1, *shape), separator.end() - 1


def _invalid(position: int) -> BadInput:
    return BadInput(f"not valid JSON: an array of numbers is malformed at or after byte {position:,}")
