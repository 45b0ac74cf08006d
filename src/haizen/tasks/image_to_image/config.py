"""The settings of a graph that turns a picture into another."""

from haizen.tasks.config import TaskConfig


class ImageToImageConfig(TaskConfig, frozen=True, tag="image-to-image"):
    pixel_range: tuple[float, float]  # The values of black and white, for both input and output.
    max_pixels: int  # A larger picture is shrunk for the graph, and its answer enlarged.
    planes: bool = True  # True for [N, 3, H, W], and False for [N, H, W, 3].
    multiple: int = 1  # Each side is padded to a multiple of this, and to at least `min_side`.
    min_side: int = 1
    fixed_size: tuple[int, int] | None = None  # Width and height, for a graph that takes no other.
    scale: int = 1  # How many times larger the output is than the input.
