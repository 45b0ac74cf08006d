"""JPEG through libjpeg-turbo: fast, able to decode at reduced scale, and strict about damage."""

import re

import simplejpeg

from haizen.core.errors import BadInput, one_line
from haizen.core.tensors import Array

_START, _START_OF_SCAN, _METADATA, _JFIF = b"\xff\xd8", b"\xff\xda", b"\xff\xe1", b"\xff\xe0"
_SEQUENTIAL_FRAMES = (b"\xff\xc0", b"\xff\xc1")
_MARKER = re.compile(rb"\xff[\xc0-\xfe]")
_MAX_SEGMENTS, _MAX_STRAY_BYTES = 2000, 4096
# With these warnings libjpeg makes up the missing pixels. Its other warnings leave the picture intact.
_DAMAGE = ("remature end", "bad Huffman", "bad arithmetic", "instead of RST")


def plain_size(data: bytes) -> tuple[int, int] | None:
    """Returns the size of a colour or grey JPEG that has no EXIF or XMP, and otherwise None.

    This is quicker than having Pillow read the header.
    """
    if not data.startswith(_START) or any(data[at : at + 2] == _METADATA for at, _ in _header_segments(data)):
        return None
    try:
        height, width, colours, _ = simplejpeg.decode_jpeg_header(data)
    except (ValueError, KeyError):
        return None
    return (width, height) if colours in ("YCbCr", "Gray") else None


def decode(data: bytes, width: int, height: int, is_cmyk: bool) -> Array | None:
    """Decodes to RGB at the file's size divided by 1, 2, 4 or 8. Returns None if Pillow must decode it.

    Pillow silently fills in missing data, so even files that it will decode are checked here first.
    """
    # libjpeg reports only its first warning, and a harmless one in the header would hide the rest.
    for tidied in (False, True):
        version = _with_tidy_header(data) if tidied else data
        try:
            pixels: Array = simplejpeg.decode_jpeg(
                version, "CMYK" if is_cmyk else "RGB", min_width=width, min_height=height, strict=True
            )
        except ValueError as error:
            if any(sign in str(error) for sign in _DAMAGE):
                raise BadInput(f"the JPEG is truncated or corrupt: {one_line(error)}") from None
        else:
            return pixels if pixels.shape == (height, width, 3) else None
    return None


def _header_segments(data: bytes) -> list[tuple[int, int]]:
    """Where each segment starts and ends, up to and including the first scan's header."""
    segments: list[tuple[int, int]] = []
    end = len(_START)
    while len(segments) < _MAX_SEGMENTS and (marker := _MARKER.search(data, end, end + _MAX_STRAY_BYTES)):
        end = marker.end() + int.from_bytes(data[marker.end() : marker.end() + 2])
        segments.append((marker.start(), end))
        if marker[0] == _START_OF_SCAN:
            return segments
    raise BadInput("the JPEG is truncated or corrupt: its header leads to no pixels")


def _with_tidy_header(data: bytes) -> bytes:
    """Repairs header quirks that some cameras write: stray bytes, a wrong version, unused scan settings."""
    spans = _header_segments(data)
    segments = [bytearray(data[start:end]) for start, end in spans]
    is_sequential = any(segment[:2] in _SEQUENTIAL_FRAMES for segment in segments)
    for segment in segments:
        if segment[:2] == _JFIF and segment[4:9] == b"JFIF\0":
            segment[9:10] = b"\1"
        elif segment[:2] == _START_OF_SCAN and is_sequential:
            segment[-3:] = b"\0\x3f\0"
    return b"".join([_START, *segments, data[spans[-1][1] :]])
