"""A request's JSON. No key may be given twice, since either value might be the one that was meant."""

import json
import secrets
from collections.abc import Callable
from typing import Any

from haizen.core.errors import BadInput
from haizen.serialization.bounds import check_json
from haizen.serialization.json_arrays import JsonArray, find_arrays
from haizen.serialization.progress import report_progress
from haizen.serialization.text import json_text, parse_json, reading_json

# With fewer values, plain lists take a few tens of MB at most, and are faster.
_MANY_VALUES = 500_000
_CONTAINERS = frozenset((dict, list))

# An IsTensor says whether a tensor is expected at this path of keys from the top. Lists add no key.
IsTensor = Callable[[tuple[str, ...]], bool]


class RepeatedKey(BadInput):
    pass


def parse_body(data: bytes, is_tensor: IsTensor | None = None) -> Any:
    """Parses a body. In a large one each tensor stays text, as a `JsonArray` for `to_array` to read."""
    if is_tensor and len(data) > 2 * _MANY_VALUES and data.count(b",") > _MANY_VALUES:
        return _with_tensors_as_text(data, is_tensor)
    value = parse_json(data)
    check_keys(data, value)
    return value


def check_keys(data: bytes, value: Any) -> None:
    """Refuses a repeated key, whose last value a parser would silently keep.

    Every key has a colon, so a body with no more colons than parsed keys need not be parsed again.
    """
    if data.find(b":") == data.rfind(b":"):
        return
    try:
        if not _has_more_colons(data, _count_keys(value)):
            return
    except RecursionError:
        pass  # The parser below reports this error.
    report_progress()
    with reading_json():
        _check_pairs(json_text(data))


def _has_more_colons(data: bytes, count: int) -> bool:
    if count > 8 or len(data) < 2000:
        return data.count(b":") > count
    position = -1
    # In a large body with few keys, such as a photo's base64, `find` is many times faster than `count`.
    while count >= 0 and (position := data.find(b":", position + 1)) >= 0:
        count -= 1
    return count < 0


def _count_keys(value: Any) -> int:
    """Counts keys. It skips lists that do not start with an object, so the count may be too low."""
    count = 0
    if type(value) is dict:
        for each in value.values():
            count += _count_keys(each) + 1 if type(each) in _CONTAINERS else 1
    elif type(value) is list and value and type(value[0]) is dict:
        count = sum(map(_count_keys, value))
    return count


def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """An `object_pairs_hook` for the standard parser that refuses a repeated key."""
    named = dict(pairs)
    if len(named) < len(pairs):
        seen = set()
        for name, _ in pairs:
            if name in seen:
                raise RepeatedKey(f"the key or column {name[:60]!r} is given twice in one JSON object")
            seen.add(name)
    return named


# The hook discards each object, so this second parse takes little memory.
_check_pairs = json.JSONDecoder(object_pairs_hook=lambda pairs: len(without_repeats(pairs))).decode


def _with_tensors_as_text(data: bytes, is_tensor: IsTensor) -> Any:
    """Parses the body with a random placeholder for each long array, and then puts the arrays back."""
    check_json(data)
    mark, rest, end = secrets.token_hex(8), [], 0
    arrays: dict[str, JsonArray] = {}
    for array in find_arrays(data):
        arrays[name := f"{mark}{len(arrays)}"] = array
        rest += [data[end : array.start], b'"%s"' % name.encode()]
        end = array.end

    def restored(value: Any, keys: tuple[str, ...]) -> Any:
        if type(value) is dict:
            return {key: restored(each, (*keys, key)) for key, each in value.items()}
        if type(value) is list:
            return [restored(each, keys) if type(each) in (dict, list) else each for each in value]
        if type(value) is str and (array := arrays.get(value)):
            return array if is_tensor(keys) else array.tolist()
        return value

    if not arrays:
        return parse_body(data)
    with reading_json():
        return restored(parse_body(b"".join([*rest, data[end:]])), ())
