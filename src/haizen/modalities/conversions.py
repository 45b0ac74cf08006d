"""The one table from what a codec read to what a predictor takes.

A codec yields a blob (bytes), a JSON-like value or arrays. A pair that is not in the table is a 400.
"""

import json
from collections.abc import Callable
from typing import Any, Literal

from haizen.core.columns import Row
from haizen.core.errors import BadInput, TooLarge, UnsupportedMedia
from haizen.core.messages import JSON_TYPE, Request
from haizen.core.predictor import Signature
from haizen.core.settings import MAX_INSTANCES, MAX_ROWS, MAX_TEXT_CHARACTERS
from haizen.core.tensors import Tensors
from haizen.modalities.table.bodies import read_body
from haizen.modalities.table.row_values import to_instance
from haizen.modalities.tensor.arrays import to_tensors
from haizen.modalities.tensor.numpy_files import NPY_MAGIC, ZIP_MAGIC, read_numpy
from haizen.serialization.bounds import check_count
from haizen.serialization.instances import each_instance
from haizen.serialization.json_bodies import parse_body
from haizen.serialization.text import ascii_start, decode_base64, decode_text, preview

Form = Literal["blob", "value", "arrays"]

IMAGE_KEYS = ("b64", "image", "image_bytes", "data")
TEXT_KEYS = ("text", "data")
# How each image format that we read begins in base64. No image file itself begins like this.
_BASE64_IMAGE_STARTS = (
    b"data:", b"/9j/", b"_9j_", b"iVBOR", b"R0lGOD", b"Qk", b"SUkq", b"TU0A", b"UklGR", b"AAAA",
)  # fmt: skip


def _image_from_blob(blob: bytes, signature: Signature) -> bytes:
    return decode_base64(blob) if blob[:16].lstrip().startswith(_BASE64_IMAGE_STARTS) else blob


def image_in_a_form(field: bytes) -> bytes:
    """A form reads + as a space, which base64's decoder would skip, and so shift every later byte."""
    if field.startswith(_BASE64_IMAGE_STARTS) and b" " in field:
        raise BadInput(
            "the image's base64 has a space, which is how a form reads +; escape it, as curl's "
            "--data-urlencode does"
        )
    return field


def _image_from_value(value: Any, signature: Signature) -> bytes:
    found = _unwrap(_unwrap(value, IMAGE_KEYS), ("b64",))
    if not isinstance(found, str):
        raise BadInput(f'expected an image as {{"b64": "..."}}; got {preview(value)}')
    if found.startswith(("http://", "https://", "file://", "s3://", "gs://")):
        raise BadInput("the server never fetches a URL; send the image itself")
    return decode_base64(found)


def _text_from_blob(blob: bytes, signature: Signature) -> str:
    return _text_from_value(decode_text(blob), signature)


def _text_from_value(value: Any, signature: Signature) -> str:
    found = _unwrap(value, TEXT_KEYS)
    if isinstance(found, dict) and isinstance(encoded := _unwrap(found, ("b64",)), str):
        found = decode_text(decode_base64(encoded))
    if not isinstance(found, str):
        raise BadInput(f'expected a string or {{"text": "..."}}; got {preview(value)}')
    if len(found) > MAX_TEXT_CHARACTERS:
        raise TooLarge(f"the text has {len(found):,} characters; the limit is {MAX_TEXT_CHARACTERS:,}")
    if not found.strip():
        raise BadInput("the text is empty")
    try:
        found.encode()
    except UnicodeEncodeError:
        raise BadInput("the text holds half of a surrogate pair") from None
    return found


def _tensors_from_blob(blob: bytes, signature: Signature) -> Tensors:
    if blob.startswith((NPY_MAGIC, ZIP_MAGIC)):
        return _tensors_from_value(read_numpy(blob), signature)
    if ascii_start(blob)[:1] in (b"{", b"["):
        return _tensors_from_value(parse_body(blob, lambda keys: True), signature)
    raise UnsupportedMedia(
        f"this model takes tensors, as JSON, .npy or .npz: {', '.join(map(str, signature.inputs))}; "
        f"the body starts with {preview(blob)}"
    )


def _tensors_from_value(value: Any, signature: Signature) -> Tensors:
    return to_tensors(value, signature)


def _unwrap(value: Any, keys: tuple[str, ...]) -> Any:
    """The member of an object that has one of `keys` and nothing else, so that no field is ignored."""
    if isinstance(value, dict) and len(value) == 1 and (key := next(iter(value))) in keys:
        return value[key]
    return value


def _arguments_from_blob(blob: Any, signature: Signature) -> dict[str, Any]:
    return {signature.parameters[0].name: blob}


def _arguments_from_value(value: Any, signature: Signature) -> dict[str, Any]:
    """An object holds the arguments by name, unless it is itself the first one."""
    first, names = signature.parameters[0], {parameter.name for parameter in signature.parameters}
    if not isinstance(value, dict) or (
        first.takes == "object" and (len(names) == 1 or names.isdisjoint(value))
    ):
        return {first.name: value}
    is_wrapper = len(value) == 1 and next(iter(value)) in {*IMAGE_KEYS, *TEXT_KEYS} - names
    return {first.name: value} if is_wrapper and first.takes in ("image", "text", "bytes") else value


def _request_from_blob(blob: bytes, signature: Signature) -> Request:
    return Request(blob, [])


def _request_from_value(value: Any, signature: Signature) -> Request:
    if isinstance(value, dict) and isinstance(encoded := _unwrap(value, ("b64",)), str):
        return Request(decode_base64(encoded), [(b"content-type", b"application/octet-stream")])
    if isinstance(value, str):
        return Request(_text_from_value(value, signature).encode(), [(b"content-type", b"text/plain")])
    return Request(json.dumps(value).encode(), [JSON_TYPE])


def _rows_from_blob(blob: bytes, signature: Signature) -> Row | list[Row]:
    rows, is_one = read_body(blob, b"", signature.columns, {})
    return rows[0] if is_one else list(rows)


def _rows_from_value(value: Any, signature: Signature) -> Row | list[Row]:
    return to_instance(value, signature.columns)


CONVERSIONS: dict[tuple[Form, str], Callable[[Any, Signature], Any]] = {
    ("blob", "image"): _image_from_blob,
    ("value", "image"): _image_from_value,
    ("blob", "text"): _text_from_blob,
    ("value", "text"): _text_from_value,
    ("blob", "tensors"): _tensors_from_blob,
    ("value", "tensors"): _tensors_from_value,
    ("arrays", "tensors"): _tensors_from_value,
    ("blob", "arguments"): _arguments_from_blob,
    ("value", "arguments"): _arguments_from_value,
    ("arrays", "arguments"): lambda named, signature: named,
    ("blob", "request"): _request_from_blob,
    ("value", "request"): _request_from_value,
    ("blob", "rows"): _rows_from_blob,
    ("value", "rows"): _rows_from_value,
    ("arrays", "rows"): _rows_from_value,
}


def convert(item: Any, form: Form, signature: Signature) -> Any:
    conversion = CONVERSIONS.get((form, signature.takes))
    if conversion is None:
        raise BadInput(f"the {signature.name!r} signature takes {signature.takes}, not {form}")
    return conversion(item, signature)


def check_instance_count(count: int, signature: Signature) -> None:
    check_count(count, MAX_ROWS if signature.takes == "rows" else MAX_INSTANCES)


def convert_each(items: list[Any], form: Form, signature: Signature) -> list[Any]:
    check_instance_count(len(items), signature)
    return each_instance(items, lambda item: convert(item, form, signature))
