"""A picture that answers a request, as a file."""

import io
from collections.abc import Mapping
from typing import Any

from PIL import Image

from haizen.core.errors import BadInput
from haizen.modalities.values import Picture

_SAVING: dict[str, dict[str, Any]] = {
    "jpeg": {"quality": 95, "subsampling": 0},
    "png": {"compress_level": 1},
    "webp": {"quality": 95},
}


def encode_picture(picture: Image.Image, parameters: Mapping[str, Any], came_as_jpeg: bool) -> Picture:
    form = str(parameters.get("format", "jpeg" if came_as_jpeg else "png")).lower().replace("jpg", "jpeg")
    if form not in _SAVING:
        raise BadInput(f"format must be jpeg, png or webp; got {form[:24]!r}")
    stream = io.BytesIO()
    try:
        picture.save(stream, form, **_SAVING[form])
    except (ValueError, OSError):
        raise BadInput(f"a picture of {picture.width}x{picture.height} is too large for {form}") from None
    return Picture(stream.getvalue(), f"image/{form}")
