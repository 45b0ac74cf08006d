"""Bodies that an image classifier must refuse, each with its status and a part of its message."""

import base64
import json
import struct

from pictures import JPEG_QUIRKS, heic, picture, png, saved

JPEG = saved(picture())


def jpeg_declaring(width, height):
    at = JPEG.index(b"\xff\xc0") + 5
    return JPEG[:at] + struct.pack(">HH", height, width) + JPEG[at + 4 :]


def heic_declaring(width, height, find):
    """The grid's size comes first in the file, and its tiles' size last."""
    data = heic("tiled-turned")
    at = find(data, b"ispe") + 8
    return data[:at] + struct.pack(">II", width, height) + data[at + 8 :]


def halved(data):
    return data[: len(data) // 2]


def b64(data):
    return {"b64": base64.b64encode(data).decode()}


BAD_BODIES = {
    "empty": (b"", 400, "empty"),
    "text": (b"hello, is this a cat?", 415, "not an image"),
    "a file's name": (b"cat.jpg", 415, "starts with 'cat.jpg'"),
    "a pdf": (b"%PDF-1.7\n", 415, "not an image"),
    "postscript": (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", 415, "not an image"),
    "a heic's first bytes": (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", 400, "HEIC is truncated"),
    "another heif": (b"\0\0\0\x18ftypmif1\0\0\0\0mif1j2ki", 415, "neither HEIC nor"),
    "truncated heic": (halved(heic("tiled-turned")), 400, "HEIC is truncated"),
    "heic of 30000x30000": (heic_declaring(30000, 30000, bytes.index), 413, "30000x30000"),
    "heic with tiles of 30000x30000": (heic_declaring(30000, 30000, bytes.rindex), 413, "30000x30000"),
    "heic larger than its data": (heic_declaring(9000, 9000, bytes.index), 400, "HEIC is truncated"),
    "truncated jpeg": (halved(JPEG), 400, "truncated"),
    "truncated jpeg with an end marker": (halved(JPEG) + b"\xff\xd9", 400, "truncated"),
    "a jpeg's first bytes, then zeros": (JPEG[:20] + bytes(20_000_000), 400, "truncated"),
    "truncated jpeg header": (JPEG[:100], 400, "truncated"),
    "truncated padded jpeg": (halved(JPEG.replace(b"\xff\xdb", b"\0\0\xff\xdb", 1)), 400, "truncated"),
    **{
        f"filled-in jpeg with {name}": (halved(quirk(JPEG)) + b"\xff\xd9", 400, "truncated")
        for name, quirk in JPEG_QUIRKS.items()
    },
    "32-bit tiff": (saved(picture().convert("I"), "TIFF"), 415, "which of its values is white"),
    "truncated progressive jpeg": (halved(saved(picture(), progressive=True)), 400, "truncated"),
    "truncated cmyk jpeg": (halved(saved(picture().convert("CMYK"))) + b"\xff\xd9", 400, "truncated"),
    **{
        f"truncated {format}": (halved(saved(picture(), format)), 400, "truncated")
        for format in ("PNG", "GIF", "BMP", "TIFF", "WEBP", "AVIF")
    },
    "jpeg of 30000x30000": (jpeg_declaring(30000, 30000), 413, "30000x30000"),
    "jpeg larger than its data": (jpeg_declaring(9000, 9000), 400, "truncated"),
    "png of 30000x30000": (png(30000, 30000, 8, b"\0" * 99), 413, "30000x30000"),
    "broken json": (b'{"instances": [', 400, "not valid JSON"),
    "deep json": (b"[" * 100_000, 400, "nested too deeply"),
    "no instances": (b'{"instances": []}', 400, "at least one"),
    "a number": (b'{"instances": [7]}', 400, "expected an image"),
    "bad base64": (b'{"b64": "no*such*thing"}', 400, "base64"),
    "a url": (b'{"instances": ["http://127.0.0.1:9/cat.jpg"]}', 400, "never fetches"),
    "a stray key": (json.dumps({"instances": [b64(JPEG)], "topk": 1}).encode(), 400, "'topk'"),
    "one bad instance": (json.dumps({"instances": [b64(JPEG), b64(b"x")]}).encode(), 415, "instance 1:"),
    "too many instances": (json.dumps({"instances": ["AA"] * 1025}).encode(), 413, "limit is 1,024"),
}
