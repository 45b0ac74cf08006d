"""HEIC, as iPhones save photos, through libheif. The decoder is loaded only when such a file arrives."""

import io
import re
from collections.abc import Iterator

from PIL import Image

from haizen.core.errors import BadInput, one_line

_HEVC_BRANDS = frozenset((b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx"))
_GENERAL_BRANDS = (b"mif1", b"msf1")  # These say only that the file is HEIF, as an AVIF is too.
_MAX_BRANDS = 64
_SIZE_PROPERTY = re.compile(rb"\x00\x00\x00\x14ispe.{4}(.{4})(.{4})", re.DOTALL)


def is_heic(data: bytes) -> bool:
    if data[4:8] != b"ftyp":
        return False
    end = min(int.from_bytes(data[:4]), 16 + 4 * _MAX_BRANDS)
    major, others = bytes(data[8:12]), (bytes(data[at : at + 4]) for at in range(16, end, 4))
    return major in _HEVC_BRANDS or (major in _GENERAL_BRANDS and not _HEVC_BRANDS.isdisjoint(others))


def declared_sizes(data: bytes) -> Iterator[tuple[int, int]]:
    """Yields the size of every image in the file. A tile or an alpha plane may be larger than the photo."""
    for found in _SIZE_PROPERTY.finditer(data):
        yield int.from_bytes(found[1]), int.from_bytes(found[2])


def open_heic(data: bytes) -> Image.Image:
    """Returns the file's primary image, not yet decoded, without its thumbnails, depth or gain map.

    libheif turns the image upright by the container's own `irot` and `imir`. EXIF only repeats those, so the
    image that is returned has no orientation left to apply.
    """
    # The plugin is not registered with Pillow, which would change what users' code in this process opens.
    from pi_heif import HeifImageFile

    try:
        image: Image.Image = HeifImageFile(io.BytesIO(data))
    except Exception as error:
        raise BadInput(f"the HEIC is truncated or corrupt: {one_line(error)}") from None
    return image
