"""A picture with its boxes drawn."""

import colorsys
import functools
from collections.abc import Mapping, Sequence
from typing import Any

from PIL import Image, ImageDraw, ImageFont

_font = functools.lru_cache(32)(ImageFont.load_default)


def draw_boxes(picture: Image.Image, found: Sequence[Mapping[str, Any]]) -> None:
    """Draws the boxes with the best on top. A box too narrow for its caption gets none, to limit clutter."""
    pen, side = ImageDraw.Draw(picture), max(picture.size)
    line, font = max(round(side / 400), 1), _font(min(max(side // 60, 11), 200))
    for each in reversed(found):
        left, top, right, bottom = each["box"]
        colour = _colour(each["index"])
        pen.rectangle((left, top, max(right - 1, left), max(bottom - 1, top)), outline=colour, width=line)
        caption = f"{each['label']} {each['score']:.2f}"
        _, _, width, height = pen.textbbox((line, line), caption, font)
        if width <= 1.5 * (right - left):
            start = max(top - height - line, 0)
            pen.rectangle((left, start, left + width + line, start + height + line), colour)
            pen.text((left + line, start + line), caption, "black", font)


def _colour(index: int) -> tuple[int, ...]:
    # Steps of the golden ratio keep neighbouring classes far apart in hue.
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(index * 0.618 % 1, 0.7, 1))
