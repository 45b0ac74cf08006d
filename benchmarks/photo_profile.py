"""Where a photo's time goes before it reaches ResNet-50, in CPU time on one core.

Usage: python benchmarks/photo_profile.py FOLDER_OF_JPEGS...
"""

import sys
import time
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from haizen.host import cpu
from haizen.modalities.image.decode import ImageFile
from haizen.tasks.common.images.config import ImageSettings
from haizen.tasks.common.images.image_fit import fit_image

RESNET = ImageSettings(235, (224, 224), "bicubic", (0, 0, 0), (1, 1, 1))
STEPS: dict[str, Callable[[bytes], object]] = {
    "decoding and resizing": lambda photo: fit_image(photo, RESNET),
    "at half the usual scale": lambda photo: fit_image(photo, replace(RESNET, oversampling=1)),
    # At an eighth of its size a block is one pixel, so little but Huffman decoding is left.
    "Huffman decoding": lambda photo: ImageFile(photo).decode(8),
}


def milliseconds(step: Callable[[bytes], object], photos: list[bytes]) -> float:
    started = time.thread_time()
    for photo in photos:
        step(photo)
    return (time.thread_time() - started) / len(photos) * 1000


def main() -> None:
    print(f"{cpu.name()}\n\n| photos | {' | '.join(f'{name}, ms' for name in STEPS)} |\n|---|---|---|---|")
    for folder in map(Path, sys.argv[1:]):
        photos = [path.read_bytes() for path in sorted(folder.glob("*.jpg"))]
        rounds = [[milliseconds(step, photos) for step in STEPS.values()] for _ in range(3)]
        print(f"| {folder.name} | {' | '.join(f'{min(each):.2f}' for each in zip(*rounds, strict=True))} |")


if __name__ == "__main__":
    main()
