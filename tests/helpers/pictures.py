"""One picture, saved in the many ways that cameras and programs save it."""

import io
import struct
import zlib
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

T = Image.Transpose
# How a camera stores the upright picture under each EXIF orientation.
STORED_AS = {
    2: T.FLIP_LEFT_RIGHT, 3: T.ROTATE_180, 4: T.FLIP_TOP_BOTTOM, 5: T.TRANSPOSE,
    6: T.ROTATE_90, 7: T.TRANSVERSE, 8: T.ROTATE_270,
}  # fmt: skip


def picture(width=321, height=240, seed=0):
    """Soft patches of colour, different on every side."""
    patches = np.random.default_rng(seed).integers(0, 256, (5, 7, 3), np.uint8)
    return Image.fromarray(patches).resize((width, height), Image.Resampling.BICUBIC)


def saved(image, format="JPEG", **options):
    stream = io.BytesIO()
    image.save(stream, format, **({"quality": 95} if format in ("JPEG", "WEBP", "AVIF") else {}) | options)
    return stream.getvalue()


def heic(name):
    """A file in tests/files/heic, whose README says what each holds."""
    return (Path(__file__).parents[1] / "files" / "heic" / f"{name}.heic").read_bytes()


def turned(image, orientation, format="JPEG", **options):
    exif = Image.Exif()
    exif[0x0112] = orientation
    stored = image.transpose(STORED_AS[orientation]) if orientation in STORED_AS else image
    data = saved(stored, format, exif=exif, **options)
    assert ImageOps.exif_transpose(Image.open(io.BytesIO(data))).size == image.size
    return data


def grey(image):
    return image.convert("L")


def deep_grey(image):
    return Image.fromarray(np.asarray(grey(image)).astype(np.uint16) * 257)


def with_hole(image, colour):
    """The picture with a corner of one colour, which is transparent if the colour says so."""
    image = image.convert("RGBA")
    image.paste(colour, (0, 0, image.width // 2, image.height // 2))
    return image


def palette(image):
    return image.quantize(256)


def clean(image):
    return image


def _on_white(image):
    return with_hole(image, "white").convert("RGB")


def _with_transparent_entry(image):
    indexed = _on_white(image).quantize(255)
    indexed.putpalette([*indexed.getpalette()[: 255 * 3], 255, 0, 0])
    indexed.paste(255, (0, 0, image.width // 2, image.height // 2))
    return indexed


JPEG_QUIRKS = {
    "stray bytes": lambda data: data.replace(b"\xff\xdb", b"\0\0\xff\xdb", 1),
    "a wrong version": lambda data: data.replace(b"JFIF\0\1", b"JFIF\0\2", 1),
    "blank scan settings": lambda data: data.replace(b"\3\x11\0\x3f\0", b"\3\x11\0\0\0", 1),
}

# Each form's name, the picture that a person sees in it, and how it is saved.
FORMS = {
    **{f"jpeg orientation {n}": (clean, lambda image, n=n: turned(image, n)) for n in range(1, 9)},
    **{
        f"{format} orientation {n}": (clean, lambda image, n=n, format=format: turned(image, n, format))
        for format in ("PNG", "TIFF", "WEBP", "AVIF")
        for n in (3, 6, 7)
    },
    "jpeg with an impossible orientation": (clean, lambda image: turned(image, 9)),
    "jpeg with broken exif": (clean, lambda image: saved(image, exif=b"Exif\0\0II*\0\xff\xff\xff\x7f")),
    "progressive jpeg": (clean, lambda image: saved(image, progressive=True)),
    "rgb jpeg": (clean, lambda image: saved(image, keep_rgb=True)),
    "cmyk jpeg": (clean, lambda image: saved(image.convert("CMYK"))),
    "turned cmyk jpeg": (clean, lambda image: turned(image.convert("CMYK"), 6)),
    "grey jpeg": (grey, lambda image: saved(grey(image))),
    "jpeg with bytes after its end": (clean, lambda image: saved(image) + b"\0ftypmp42\xff\xd8" * 999),
    **{
        f"jpeg with {name}": (clean, lambda image, q=quirk: q(saved(image)))
        for name, quirk in JPEG_QUIRKS.items()
    },
    "16-bit tiff where zero is white": (
        lambda image: ImageOps.invert(grey(image)),
        lambda image: saved(deep_grey(image), "TIFF").replace(
            b"\6\1\3\0\1\0\0\0\1", b"\6\1\3\0\1\0\0\0\0", 1
        ),
    ),
    "two-picture jpeg": (
        clean,
        lambda image: saved(image, "MPO", quality=95, save_all=True, append_images=[picture()]),
    ),
    "opaque rgba png": (clean, lambda image: saved(image.convert("RGBA"), "PNG")),
    "transparent png": (_on_white, lambda image: saved(with_hole(image, (255, 0, 0, 0)), "PNG")),
    "grey png with alpha": (grey, lambda image: saved(image.convert("LA"), "PNG")),
    "palette png": (palette, lambda image: saved(palette(image), "PNG")),
    "transparent palette png": (
        lambda image: _on_white(image).quantize(255),
        lambda image: saved(_with_transparent_entry(image), "PNG", transparency=255),
    ),
    "16-bit grey png": (grey, lambda image: saved(deep_grey(image), "PNG")),
    "16-bit rgb png": (clean, lambda image: _deep_rgb_png(image)),
    "16-bit tiff": (grey, lambda image: saved(deep_grey(image), "TIFF")),
    "float tiff": (
        grey,
        lambda image: saved(Image.fromarray(np.asarray(grey(image), np.float32) / 255), "TIFF"),
    ),
    "cmyk tiff": (clean, lambda image: saved(image.convert("CMYK"), "TIFF", compression="tiff_lzw")),
    "gif": (palette, lambda image: saved(palette(image), "GIF")),
    "animated gif": (
        palette,
        lambda image: saved(
            palette(image), "GIF", save_all=True, append_images=[picture(*image.size, seed=9)]
        ),
    ),
    **{
        format: (clean, lambda image, format=format: saved(image, format))
        for format in ("BMP", "TIFF", "WEBP", "AVIF")
    },
}


def png(width, height, depth, rows):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = struct.pack(">IIBBBBB", width, height, depth, 2, 0, 0, 0)
    return (
        b"\x89PNG\r\n\x1a\n"
        + chunk(b"IHDR", header)
        + chunk(b"IDAT", zlib.compress(rows))
        + chunk(b"IEND", b"")
    )


def _deep_rgb_png(image):
    rows = (np.asarray(image).astype(np.uint16) * 257).astype(">u2")
    return png(*image.size, 16, b"".join(b"\0" + row.tobytes() for row in rows))
