"""Image files, as people send them, to 8-bit RGB."""

import contextlib
import io
import math
import warnings
from dataclasses import dataclass

import numpy as np
import simplejpeg
from PIL import ExifTags, Image, UnidentifiedImageError

from haizen.codecs.text import preview
from haizen.core.errors import BadInput, HaizenError, TooLarge, UnsupportedMedia, one_line
from haizen.core.settings import MAX_IMAGE_PIXELS
from haizen.core.tensors import Array

# Pillow reads many more, some through outside programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
_ACCEPTED = "JPEG, PNG, GIF, BMP, TIFF, WebP or AVIF"
_MAGIC = {b"\xff\xd8": "JPEG", b"\x89PNG": "PNG", b"GIF8": "GIF", b"II*\0": "TIFF", b"MM\0*": "TIFF"}
# libjpeg's warnings for which it invents pixels. Its other warnings leave the picture whole.
_JPEG_DAMAGE = ("remature end", "bad Huffman", "bad arithmetic", "instead of RST")

Image.MAX_IMAGE_PIXELS = None  # `ImageFile` applies our own limit, with a clearer message.
warnings.filterwarnings("ignore", module=r"PIL\.")


@dataclass(slots=True)
class Pixels:
    """An image as stored, before its orientation is applied."""

    rgb: Array
    reduction: int  # Each side is 1/reduction of the file's, rounded up.


class ImageFile:
    """Reads the header only; `decode` reads the pixels."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self._image = _open(data)
        self._check_size()
        self._is_jpeg = self._image.format in ("JPEG", "MPO")
        if not self._is_jpeg:
            # PNG may keep its EXIF after the pixels, and Pillow turns a TIFF upright as it loads.
            self._load()
        self.width, self.height = self._image.size
        self.orientation = _orientation(self._image)

    def _check_size(self) -> None:
        width, height = self._image.size
        if width * height > MAX_IMAGE_PIXELS:
            raise TooLarge(
                f"the image declares {width}x{height} pixels; "
                f"the limit is {MAX_IMAGE_PIXELS // 1_000_000} megapixels"
            )

    def decode(self, reduction: int = 1) -> Pixels:
        """A JPEG can be decoded at 1/2, 1/4 or 1/8 of its size, far faster. Others ignore `reduction`."""
        if self._is_jpeg:
            rgb = self._decode_jpeg(reduction)
            if rgb is not None:
                return Pixels(rgb, reduction)
            self._load()
        try:
            return Pixels(np.asarray(_to_rgb(self._image)), 1)
        except ValueError as error:
            raise UnsupportedMedia(f"cannot read this {self._image.mode} image: {one_line(error)}") from None

    def _decode_jpeg(self, reduction: int) -> Array | None:
        width, height = math.ceil(self.width / reduction), math.ceil(self.height / reduction)
        is_cmyk = self._image.mode == "CMYK"
        try:
            # CMYK is decoded here only to find damage, which Pillow would paint over.
            rgb: Array = simplejpeg.decode_jpeg(
                self._data, "CMYK" if is_cmyk else "RGB", min_width=width, min_height=height, strict=True
            )
        except ValueError as error:
            if any(sign in str(error) for sign in _JPEG_DAMAGE):
                raise BadInput(f"the JPEG is truncated or corrupt: {one_line(error)}") from None
            return None
        return rgb if rgb.shape == (height, width, 3) else None

    def _load(self) -> None:
        try:
            self._image.load()
        except Exception as error:
            raise BadInput(f"the {self._image.format} is truncated or corrupt: {one_line(error)}") from None


def _open(data: bytes) -> Image.Image:
    try:
        return Image.open(io.BytesIO(data), formats=_FORMATS)
    except UnidentifiedImageError:
        raise _unidentified(data) from None
    except Exception as error:
        raise BadInput(f"the image is truncated or corrupt: {one_line(error)}") from None


def _unidentified(data: bytes) -> HaizenError:
    if not data:
        return BadInput("the image is empty")
    for magic, name in _MAGIC.items():
        if data.startswith(magic):
            return BadInput(f"the {name}'s header is truncated or corrupt, or of a kind that cannot be read")
    if data[4:11] in (b"ftyphei", b"ftypmif"):
        return UnsupportedMedia(f"HEIC images are not supported; send {_ACCEPTED}")
    return UnsupportedMedia(f"not an image: expected {_ACCEPTED}, but it starts with {preview(data)}")


def _orientation(image: Image.Image) -> int:
    try:
        orientation = image.getexif().get(ExifTags.Base.Orientation)
    except Exception:
        return 1  # Viewers also show a photo with broken EXIF as it is stored.
    return int(orientation) if orientation in range(1, 9) else 1  # type: ignore[arg-type]


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "F" or image.mode.startswith("I"):
        image = _to_eight_bits(image)
    if image.mode == "CMYK" and image.info.get("icc_profile"):
        from PIL import ImageCms

        # Ink has no meaning without its profile, but a broken one still leaves the plain formula.
        with contextlib.suppress(ImageCms.PyCMSError):
            profile, srgb = io.BytesIO(image.info["icc_profile"]), ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, profile, srgb, outputMode="RGB") or image
    if image.has_transparency_data:
        # What hides under transparent pixels is arbitrary; people see the page behind them.
        layer, image = image.convert("RGBA"), Image.new("RGB", image.size, "white")
        image.paste(layer, mask=layer)
    return image if image.mode == "RGB" else image.convert("RGB")


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips deep grey at 255, which makes nearly all of it white."""
    values = np.asarray(image)
    white = 1 if image.mode == "F" else 65535
    if not (values.min() >= 0 and values.max() <= white):
        raise ValueError(f"its values lie outside 0 to {white}, so their scale is unknown")
    grey = (values * np.float32(255 / white) + np.float32(0.5)).astype(np.uint8)
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey)
