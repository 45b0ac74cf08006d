"""An instance is an image file's bytes. From Python it may also be uint8 pixels of [H, W, 3]."""

import io
from collections.abc import Mapping
from typing import Any

from haizen.core.errors import BadInput
from haizen.core.modality import Conversion, Form, Modality
from haizen.core.predictor import Signature
from haizen.core.settings import MB
from haizen.modalities.wrappers import unwrap
from haizen.serialization.text import decode_base64, preview

IMAGE_KEYS = ("image", "b64", "image_bytes", "data")
# How each image format that we read begins in base64. No image file itself begins like this.
_BASE64_IMAGE_STARTS = (
    b"data:", b"/9j/", b"_9j_", b"iVBOR", b"R0lGOD", b"Qk", b"SUkq", b"TU0A", b"UklGR", b"AAAA",
)  # fmt: skip


class Images(Modality):
    noun = "photos"
    fields = IMAGE_KEYS
    long_bytes = 16 * MB

    def conversions(self) -> Mapping[Form, Conversion]:
        return {"blob": _image_from_blob, "value": _image_from_value, "python": _image_from_python}

    def checked_field(self, data: bytes) -> bytes:
        return image_in_a_form(data)


def _image_from_blob(blob: bytes, signature: Signature) -> bytes:
    return decode_base64(blob) if blob[:16].lstrip().startswith(_BASE64_IMAGE_STARTS) else blob


def image_in_a_form(field: bytes) -> bytes:
    """Refuses a form's base64 image if it contains a space.

    A form reads an unescaped + as a space, which the base64 decoder would skip, shifting every later byte.
    """
    if field.startswith(_BASE64_IMAGE_STARTS) and b" " in field:
        raise BadInput(
            "the image's base64 has a space, which is how a form reads +; escape it, as curl's "
            "--data-urlencode does"
        )
    return field


def _image_from_value(value: Any, signature: Signature) -> bytes:
    found = unwrap(unwrap(value, IMAGE_KEYS), ("b64",))
    if not isinstance(found, str):
        raise BadInput(f'expected an image as {{"b64": "..."}}; got {preview(value)}')
    if found.startswith(("http://", "https://", "file://", "s3://", "gs://")):
        raise BadInput("the server never fetches a URL; send the image itself")
    return decode_base64(found)


def _image_from_python(given: Any, signature: Signature) -> Any:
    is_rgb = getattr(given, "dtype", None) == "uint8" and given.shape[2:] == (3,)
    return given if is_rgb else _as_image_file(given)


def _as_image_file(given: Any) -> bytes:
    """Encodes an image losslessly, so that it takes the same path as a request's photo."""
    from PIL import Image, ImageOps

    if getattr(given, "dtype", None) == "uint8":
        if given.ndim < 2 or given.shape[2:] not in ((), (2,), (3,), (4,)):
            raise BadInput(
                f"an image's array is [height, width] or [height, width, channels]; got {list(given.shape)}"
                + "; use transpose(1, 2, 0)" * (given.ndim == 3 and given.shape[0] in (3, 4))
            )
        given = Image.fromarray(given)
    if not isinstance(given, Image.Image):
        raise BadInput(
            "this model takes an image file's bytes, a pathlib.Path, a PIL image or a uint8 array; "
            f"got a {type(given).__name__}"
        )
    stream = io.BytesIO()
    upright = ImageOps.exif_transpose(given)
    upright.save(stream, "TIFF" if upright.mode in ("RGB", "CMYK", "F") else "PNG", compression="raw")
    return stream.getvalue()
