"""Summarises a call's answers independently of protocol, so that two versions' answers can be compared."""

import contextlib
import io
import json
import marshal
from typing import Any

import numpy as np
from PIL import Image

from haizen.core.errors import HaizenError
from haizen.core.messages import AGREES, Reply
from haizen.core.predictor import Chunk
from haizen.core.tensors import Array
from haizen.modalities.values import as_array, as_file, to_json
from haizen.serialization.text import decode_base64, preview
from haizen.tasks.detect.boxes import overlaps

_TOLERANCE = 0.02
_RANKED_CLASS = ({"label", "score"}, {"label", "index", "score"}, {"label", "score", "token", "sequence"})
_RANKED_DOCUMENT = {"index", "score"}
_DETECTION = {"label", "index", "score", "box"}
# Two models place a box a little differently, and differ on those that barely pass their thresholds.
_MIN_OVERLAP, _UNMATCHED_SHARE = 0.5, 0.1
_SEGMENT, _MIN_SAME_PIXELS = {"label", "index", "share", "mask"}, 0.95
_PICTURES = (b"\xff\xd8\xff", b"\x89PNG")


def summary_of(answers: list[Any], compare_with: bytes) -> bytes:
    """Returns the answers' summary if `compare_with` is empty, and otherwise the verdict on the two.

    The result is empty if the answers cannot be summarised or compared.
    """
    with contextlib.suppress(Exception):  # A failure to compare must not fail the request.
        if isinstance(answers[0], Chunk):
            return b""
        plain = [_plain(answer) for answer in answers]
        if not compare_with:
            return marshal.dumps(plain)
        found = _difference(plain, marshal.loads(compare_with), "")
        return found.encode(errors="replace") if found else AGREES
    return b""


def _plain(value: Any) -> Any:
    """Reduces an answer to JSON's types and bytes. An array becomes a (dtype, shape, bytes) tuple."""
    if isinstance(value, Reply):
        with contextlib.suppress(ValueError):
            return _plain(json.loads(value.body))
        return value.body
    if (array := as_array(value)) is not None:
        is_plain = array.dtype.kind not in "biuf"
        return _plain(array.tolist()) if is_plain else (array.dtype.str, array.shape, array.tobytes())
    if file := as_file(value):
        return file.data
    if isinstance(value, dict):
        if value.keys() == {"b64"} and isinstance(value["b64"], str):
            with contextlib.suppress(HaizenError):
                return decode_base64(value["b64"])
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        if value and all(isinstance(each, dict) and each.keys() in _RANKED_CLASS for each in value):
            return str(max(value, key=lambda each: each["score"])["label"])
        # A poor document's score is near 0, where two builds of one reranker differ by a large share.
        if value and all(isinstance(each, dict) and each.keys() == _RANKED_DOCUMENT for each in value):
            return f"document {value[0]['index']}"
        return [_plain(item) for item in value]
    return value if type(value) in (str, int, float, bool, type(None)) else json.loads(to_json(value))


def _numbers(value: Any) -> Array | None:
    if isinstance(value, tuple):
        return np.frombuffer(value[2], value[0]).reshape(value[1])
    if isinstance(value, bytes) and value.startswith(_PICTURES):
        return np.asarray(Image.open(io.BytesIO(value)).convert("RGB"), np.float32)
    is_a_row = isinstance(value, list) and value and all(type(each) in (int, float) for each in value)
    return np.asarray(value) if is_a_row or type(value) in (int, float) else None


def _difference(found: Any, live: Any, where: str) -> str | None:
    if found == live:
        return None
    if _are_boxes(found) and _are_boxes(live):
        return _difference_of_boxes(found, live, where)
    if _are_segments(found) and _are_segments(live):
        return _difference_of_segments(found, live, where)
    ours, theirs = _numbers(found), _numbers(live)
    if ours is not None and theirs is not None:
        difference = _numeric_difference(ours, theirs, where)
        if not difference or ours.ndim or theirs.ndim:
            return difference
        return f"answer{where} is {ours}, and the live one {theirs}"
    pairs: list[tuple[Any, Any]]
    if isinstance(found, dict) and isinstance(live, dict) and found.keys() == live.keys():
        pairs = list(found.items())
    elif isinstance(found, list) and isinstance(live, list) and len(found) == len(live):
        pairs = list(enumerate(found))
    else:
        return f"answer{where} is {preview(found)}, and the live one {preview(live)}"
    return next(
        filter(None, (_difference(item, live[key], f"{where}[{key!r}]") for key, item in pairs)), None
    )


def _are_boxes(value: Any) -> bool:
    return isinstance(value, list) and all(
        isinstance(each, dict)
        and each.keys() == _DETECTION
        and getattr(_numbers(each["box"]), "shape", ()) == (4,)
        for each in value
    )


def _difference_of_boxes(found: list[Any], live: list[Any], where: str) -> str | None:
    """Pairs boxes by label and overlap.

    Unpaired boxes are tolerated if their share of all scores is small.
    """
    ratios = overlaps(
        *(np.array([_numbers(each["box"]) for each in side], float).reshape(-1, 4) for side in (found, live))
    )
    extra, missing = [], dict(enumerate(live))
    for each, row in zip(found, ratios.tolist(), strict=True):
        alike = [
            at for at, other in missing.items() if other["label"] == each["label"] and row[at] >= _MIN_OVERLAP
        ]
        if alike:
            del missing[max(alike, key=row.__getitem__)]
        else:
            extra.append(each)
    unmatched = sum(each["score"] for each in (*extra, *missing.values()))
    if unmatched <= _UNMATCHED_SHARE * sum(each["score"] for each in found + live):
        return None
    return (
        f"answer{where} lacks {len(missing)} of the live one's {len(live)} boxes, and has {len(extra)} others"
    )


def _are_segments(value: Any) -> bool:
    return isinstance(value, list) and all(
        isinstance(each, dict) and each.keys() == _SEGMENT and isinstance(each["mask"], bytes)
        for each in value
    )


def _difference_of_segments(found: list[Any], live: list[Any], where: str) -> str | None:
    """Counts the pixels that keep their class, since two models never draw quite the same borders."""
    masks, same = {(each["index"], each["label"]): each["mask"] for each in live}, 0.0
    for each in found:
        if other := masks.get((each["index"], each["label"])):
            ours, theirs = (np.asarray(Image.open(io.BytesIO(mask))) for mask in (each["mask"], other))
            same += np.count_nonzero(ours & theirs) / ours.size if ours.shape == theirs.shape else 0
    if same >= _MIN_SAME_PIXELS:
        return None
    return f"answer{where} has the live one's class on {same:.0%} of pixels"


def _numeric_difference(found: Array, live: Array, where: str) -> str | None:
    if found.shape != live.shape:
        return f"answer{where} has shape {list(found.shape)}, and the live one {list(live.shape)}"
    if "f" not in (found.dtype.kind, live.dtype.kind):
        return None if np.array_equal(found, live) else f"answer{where} has other whole numbers"
    finite = np.isfinite(live)
    if not np.array_equal(found[~finite], live[~finite], equal_nan=True):
        return f"answer{where} differs where the live one is not finite"
    wide = live[finite].astype(np.float64)
    error, size = float(np.linalg.norm(found[finite] - wide)), float(np.linalg.norm(wide))
    if error <= _TOLERANCE * size + 1e-6:
        return None
    return f"answer{where} is off by {error:.3g}, where the live one has the size {size:.3g}"
