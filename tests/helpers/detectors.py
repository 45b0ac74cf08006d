"""Small detectors whose right answers can be worked out by eye, and engines that spoil them."""

import numpy as np
from models import save_graph
from odd_engines import _Altered
from PIL import Image

from haizen.runtime.engines.onnxruntime import OnnxRuntime

WIDTH, HEIGHT, CELL = 64, 48, 8
COLOURS = ["red", "green", "blue"]
_CORNERS = np.float32(
    [(x, y, x + CELL, y + CELL) for y in range(0, HEIGHT, CELL) for x in range(0, WIDTH, CELL)]
)[None]
_CENTRES = np.concatenate([_CORNERS[..., :2] + CELL / 2, np.full((1, 48, 2), CELL, np.float32)], axis=2)
_WHOLE = np.float32([WIDTH, HEIGHT] * 2)
_BEST = """
    best = ReduceMax<axes = [2]>(levels)
    which = ArgMax<axis = 2>(levels)
    number = Cast<to = 1>(which)
"""
# For each layout: the graph's outputs, how it makes them of `levels`, and its boxes.
_HEADS = {
    "ssd": (
        "float[1, 48, 4] conf, float[1, 48, 4] loc",
        "conf = Concat<axis = 2>(ones, levels) loc = Identity(cells)",
        _CORNERS / _WHOLE,
    ),
    "detr": (
        "float[1, 48, 4] logits, float[1, 48, 4] pred_boxes",
        "odds = Mul(levels, twenty) tens = Mul(ones, ten) logits = Concat<axis = 2>(odds, tens) "
        "pred_boxes = Identity(cells)",
        _CENTRES / _WHOLE,
    ),
    "yolov5": (
        "float[1, 48, 8] out",
        _BEST + "shares = Div(levels, best) out = Concat<axis = 2>(cells, best, shares)",
        _CENTRES,
    ),
    "yolov8": (
        "float[1, 7, 48] out",
        "table = Concat<axis = 2>(cells, levels) out = Transpose<perm = [0, 2, 1]>(table)",
        _CENTRES,
    ),
    "rows": ("float[1, 48, 6] out", _BEST + "out = Concat<axis = 2>(cells, best, number)", _CORNERS),
    # It suppresses by itself, and gives nothing for a picture without a spot.
    "lists": (
        "float[N, 4] boxes, int64[N] labels, float[N] scores",
        _BEST
        + """is_found = Greater(best, nearly_all) found = Reshape(is_found, flat)
        boxes = Compress<axis = 0>(cells, found) labels = Compress(which, found)
        scores = Compress(best, found)""",
        (_CORNERS / _WHOLE)[0][:, [1, 0, 3, 2]],
    ),
}


def spotter(path, layout, takes_bytes=False):
    """Each cell of 8x8 pixels is a box, and scores for each colour what share of it has that colour."""
    outputs, head, cells = _HEADS[layout]
    start = "planes = Identity(image)"
    if takes_bytes:
        start = (
            "wide = Cast<to = 1>(image) low = Div(wide, white) planes = Transpose<perm = [0, 3, 1, 2]>(low)"
        )
    return save_graph(
        path,
        f"""({"uint8[1, 48, 64, 3]" if takes_bytes else "float[N, 3, 48, 64]"} image) => ({outputs}) {{
            {start}
            pooled = AveragePool<kernel_shape = [8, 8], strides = [8, 8]>(planes)
            lit = Add(pooled, little)
            rows = Reshape(lit, shape)
            levels = Transpose<perm = [0, 2, 1]>(rows)
            {head}
        }}""",
        cells=cells,
        shape=np.array([1, 3, 48]),
        flat=np.array([-1]),
        ones=np.ones((1, 48, 1), np.float32),
        **{k: np.float32(v) for k, v in _NUMBERS.items()},
    )


_NUMBERS = {"little": 1e-4, "ten": 10, "twenty": 20, "white": 255, "nearly_all": 0.985}


def spotted(size, *spots):
    """A black picture. Each spot is a colour and a box."""
    picture = Image.new("RGB", size)
    for colour, box in spots:
        picture.paste({"green": "lime"}.get(colour, colour), box)
    return picture


class Blind(OnnxRuntime):
    """In either precision it halves all scores of an ssd spotter, which leaves the boxes where they are."""

    def precisions(self):
        return ("float32", "bfloat16")

    def load(self, *arguments, **options):
        is_scores = lambda array: array[0, 0, 0] == 1  # noqa: E731
        return _Altered(super().load(*arguments, **options), lambda a: a / 2 if is_scores(a) else a)


class Shuffling(Blind):
    """Its raw tensors are all wrong, and its boxes all right: it gives them in another order."""

    def load(self, *arguments, **options):
        return _Altered(OnnxRuntime().load(*arguments, **options), lambda array: array[:, ::-1])
