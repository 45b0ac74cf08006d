"""A map of classes as a reply: one PNG of indices, or each class with its share and mask."""

import base64
import io
import struct
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image

from haizen.core.tensors import Array

_COUNTED_AT_ONCE = 1 << 20  # NumPy widens what it counts to 64 bits.
# This maps a byte of eight pixels of one bit to the same pixels with two bits each.
_DOUBLED = np.array([int("".join(2 * bit for bit in f"{byte:08b}"), 2) for byte in range(256)], ">u2")


def as_png(values: Array) -> bytes:
    """Encodes a grey picture of 8 or 16 bits. A map is long runs of one value, which suits zlib's RLE."""
    Image.fromarray(values).save(stream := io.BytesIO(), "PNG", compress_level=1, compress_type=zlib.Z_RLE)
    return stream.getvalue()


def segments_of(classes: Array, labels: Sequence[str]) -> list[dict[str, Any]]:
    """Returns the classes that have any pixel, the largest first."""
    flat, counts = classes.reshape(-1), np.zeros(len(labels), np.int64)
    for start in range(0, len(flat), _COUNTED_AT_ONCE):
        counts += np.bincount(flat[start : start + _COUNTED_AT_ONCE], minlength=len(labels))
    return [
        {
            "label": labels[index],
            "index": index,
            "share": int(counts[index]) / len(flat),
            "mask": {"b64": base64.b64encode(_mask_as_png(classes == index)).decode()},
        }
        for index in np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)].tolist()
    ]


def _mask_as_png(mask: Array) -> bytes:
    """Encodes a grey PNG of two bits a pixel, which is several times faster than one of eight.

    Readers give its pixels as 0 and 255, whereas Pillow gives booleans for one bit. Pillow cannot write it.
    """
    height, width = mask.shape
    rows = np.zeros((height, 1 + (width + 3) // 4), np.uint8)  # Each row starts with 0, for no filter.
    rows[:, 1:] = _DOUBLED.take(np.packbits(mask, axis=1)).view(np.uint8)[:, : rows.shape[1] - 1]
    header = struct.pack(">IIBBBBB", width, height, 2, 0, 0, 0, 0)
    chunks = (b"IHDR" + header, b"IDAT" + zlib.compress(rows.data, 1), b"IEND")
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        (len(each) - 4).to_bytes(4) + each + zlib.crc32(each).to_bytes(4) for each in chunks
    )
