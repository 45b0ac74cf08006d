"""Image files, as people send them, to 8-bit RGB."""

import contextlib
import io
import math
import re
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
_MAGIC = {
    "JPEG": rb"\xff\xd8",
    "PNG": rb"\x89PNG",
    "GIF": rb"GIF8",
    "TIFF": rb"II\*\0|MM\0\*",
    "WebP": rb"RIFF....WEBP",
    "AVIF": rb"....ftypavi",
}
# libjpeg's warnings for which it invents pixels. Its other warnings leave the picture whole.
_JPEG_DAMAGE = ("remature end", "bad Huffman", "bad arithmetic", "instead of RST")
_METADATA_SEGMENT, _START_OF_SCAN = b"\xff\xe1", b"\xff\xda"
_PLAIN_HEADER_BYTES = 100_000

Image.MAX_IMAGE_PIXELS = None  # `ImageFile` applies our own limit, with a clearer message.
warnings.filterwarnings("ignore", module=r"PIL\.")


@dataclass(slots=True)
class Pixels:
    """An image as stored, before its orientation is applied."""

    rgb: Array
    reduction: int  # Each side is 1/reduction of the file's, rounded up.


class ImageFile:
    """An image's size and orientation. The size is checked before any pixel is decoded."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self._is_jpeg, self._is_cmyk, self.orientation = True, False, 1
        if size := _plain_jpeg_size(data):
            self.width, self.height = _checked(size)
            return
        image = self._image
        _checked(image.size)
        self._is_jpeg, self._is_cmyk = image.format in ("JPEG", "MPO"), image.mode == "CMYK"
        if not self._is_jpeg:
            # PNG may keep its EXIF after the pixels, and Pillow turns a TIFF upright as it loads.
            self._load()
        self.width, self.height = image.size
        self.orientation = _orientation(image)

    @property
    def _image(self) -> Image.Image:
        if not hasattr(self, "_opened"):
            self._opened = _open(self._data)
        return self._opened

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
        try:
            # CMYK is decoded here only to find damage, which Pillow would paint over.
            rgb: Array = simplejpeg.decode_jpeg(
                self._data,
                "CMYK" if self._is_cmyk else "RGB",
                min_width=width,
                min_height=height,
                strict=True,
            )
        except ValueError as error:
            if any(sign in str(error) for sign in _JPEG_DAMAGE):
                raise BadInput(f"the JPEG is truncated or corrupt: {one_line(error)}") from None
            return None
        return rgb if rgb.shape == (height, width, 3) else None

    def _load(self) -> None:
        image = self._image
        try:
            image.load()
        except Exception as error:
            raise BadInput(f"the {image.format} is truncated or corrupt: {one_line(error)}") from None


def _checked(size: tuple[int, int]) -> tuple[int, int]:
    if size[0] * size[1] > MAX_IMAGE_PIXELS:
        raise TooLarge(
            f"the image declares {size[0]}x{size[1]} pixels; "
            f"the limit is {MAX_IMAGE_PIXELS // 1_000_000} megapixels"
        )
    return size


def _plain_jpeg_size(data: bytes) -> tuple[int, int] | None:
    """For a colour or grey JPEG with no EXIF or XMP, which spares Pillow's slower reading of the header."""
    if not data.startswith(b"\xff\xd8"):
        return None
    at = 2
    while (marker := data[at : at + 2]) != _START_OF_SCAN:
        if not b"\xff\xc0" <= marker < b"\xff\xff" or marker == _METADATA_SEGMENT or at > _PLAIN_HEADER_BYTES:
            return None
        at += 2 + int.from_bytes(data[at + 2 : at + 4])
    try:
        height, width, colours, _ = simplejpeg.decode_jpeg_header(data)
    except (ValueError, KeyError):
        return None
    return (width, height) if colours in ("YCbCr", "Gray") else None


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
    for name, magic in _MAGIC.items():
        if re.match(magic, data, re.DOTALL):
            return BadInput(f"the {name} is truncated or corrupt, or of a kind that cannot be read")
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
