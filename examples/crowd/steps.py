"""The two steps of pipeline.yaml that are plain functions."""

from typing import Any

from PIL import Image


def crop(photo: Image.Image, box: list[float], margin: float = 0.5) -> Image.Image:
    """With a margin, so that a hat or a collar is in it."""
    left, top, right, bottom = box
    across, down = (right - left) * margin, (bottom - top) * margin
    wide = (left - across, top - down, right + across, bottom + down)
    limits = (photo.width, photo.height) * 2
    return photo.crop(
        tuple(min(max(round(edge), 0), limit) for edge, limit in zip(wide, limits, strict=True))
    )


def summarise(faces: list[dict[str, Any]], labels: list[str | None]) -> dict[str, Any]:
    """A face that was too unsure to be cropped has no label."""
    found = [{"box": face["box"], "label": label} for face, label in zip(faces, labels, strict=True)]
    return {"count": len(faces), "faces": found}
