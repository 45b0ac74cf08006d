"""A picture between steps: an image file, a PIL image or uint8 pixels, converted only on demand."""

import io
from typing import TYPE_CHECKING, Any

import numpy as np

from haizen.core.tensors import Array
from haizen.modalities.foreign_types import is_instance_of
from haizen.modalities.values import Picture

if TYPE_CHECKING:
    from PIL.Image import Image

_PNG_DEPTH = 24  # A PNG gives its bits per sample at this offset.


def is_opened(value: Any) -> bool:
    return is_instance_of(value, "PIL.Image", "Image")


def are_pixels(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype == np.uint8 and value.shape[2:] == (3,)


def is_a_picture(value: Any) -> bool:
    return isinstance(value, bytes | bytearray) or is_opened(value) or are_pixels(value)


def opened(picture: Any) -> "Image":
    """Returns a picture as a PIL image. A Picture is decoded once, however many steps and items read it."""
    from PIL import Image

    from haizen.modalities.image.decode import ImageFile

    if isinstance(picture, Picture) and picture.media_type == "image/png" and picture[_PNG_DEPTH] == 16:
        # A segmenter's indices of over 256 classes would be lost if they were scaled to 8 bits like a photo.
        return Image.open(io.BytesIO(picture))
    if isinstance(picture, Picture):
        if (image := picture.__dict__.get("opened")) is None:
            image = picture.__dict__["opened"] = ImageFile(bytes(picture)).upright()
        return copy_on_write(image)
    if isinstance(picture, bytes | bytearray):
        return ImageFile(bytes(picture)).upright()
    return picture if isinstance(picture, Image.Image) else Image.fromarray(picture)


def copy_on_write(image: "Image") -> "Image":
    """Returns a view of the image that shares its pixels until something draws on it.

    Pillow copies a read-only image before it changes it, but has no public call that makes such a view.
    """
    image.load()
    view = image._new(image.im)
    view.readonly = 1
    return view


def pixels_of(picture: Any) -> Array:
    return picture if isinstance(picture, np.ndarray) else np.asarray(opened(picture))


def file_of(picture: Any) -> bytes:
    if isinstance(picture, bytes | bytearray):
        return bytes(picture)
    image, stream = opened(picture), io.BytesIO()
    image.save(stream, "TIFF" if image.mode in ("CMYK", "F") else "PNG", compress_level=1)
    return stream.getvalue()


def for_a_model(picture: Any) -> bytes | Array:
    """Returns a picture as a model's input.

    An image file stays encoded, so that the model gives the same answer as when it is served alone.
    """
    if is_opened(picture) and picture.mode == "RGB":
        return np.asarray(picture)
    return picture if isinstance(picture, np.ndarray) else file_of(picture)
