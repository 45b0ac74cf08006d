"""Image files: our own reading of a JPEG's header, and the way through Pillow."""

from pictures import heic, picture, saved, turned
from readers import Reader

from haizen.modalities.image.decode import ImageFile

_MOST_PIXELS = 1_000_000  # Larger ones are allowed, but take the whole run.


def read(data: bytes) -> None:
    file = ImageFile(data)
    if file.width * file.height <= _MOST_PIXELS:
        file.decode(2)
        assert file.upright().mode == "RGB"


_SMALL = picture(16, 12)
_FILES = [
    *(saved(_SMALL, format) for format in ("JPEG", "PNG", "GIF", "BMP", "TIFF", "WEBP", "AVIF")),
    *(turned(_SMALL, 6, format) for format in ("JPEG", "PNG", "TIFF")),
    *(saved(_SMALL.convert(mode), "TIFF") for mode in ("CMYK", "F", "LA", "P", "1")),
    saved(_SMALL.convert("CMYK")),
    saved(_SMALL.convert("L").convert("I;16"), "PNG"),
    saved(_SMALL, progressive=True),
    *map(heic, ("plain", "tiled-turned", "transparent")),
]
READERS = [Reader("image", read, _FILES)]
