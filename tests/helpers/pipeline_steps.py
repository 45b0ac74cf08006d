"""Functions that the tests' pipelines are made of. It is copied beside each, as steps.py."""

import os
import pathlib
import time
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageDraw

import haizen


def double(x: float) -> float:
    return x * 2


def add(x: float, y: float = 100) -> float:
    return x + y


def shout(text: str) -> str:
    return text.upper()


def count_to(x: int) -> list[int]:
    return list(range(x))


def invert(x: float) -> float:
    if x < 0:
        raise haizen.BadInput("x must not be negative")
    return 1 / x


def same(value):
    return value


def pair(x: float) -> np.ndarray:
    return np.float32([[x, x + 1]])


def total(values: np.ndarray) -> float:
    return float(values.sum())


def place(values: np.ndarray) -> dict:
    return {"pid": os.getpid(), "address": values.ctypes.data, "values": values}


def spoil(values: np.ndarray) -> float:
    values += 1
    return 0


def empty(items: list) -> int:
    items.clear()
    return 0


def scribble(photo: Image.Image) -> tuple:
    ImageDraw.Draw(photo).rectangle((0, 0, 9, 9), "red")
    return photo.getpixel((0, 0))


def corner(photo: Image.Image, after=None) -> tuple:
    return photo.getpixel((0, 0))


def left_half(photo: Image.Image) -> Image.Image:
    return photo.crop((0, 0, photo.width // 2, photo.height))


@haizen.options(concurrency=2)
def meet(folder: str, me: str, other: str) -> bool:
    """True only if the other runs meanwhile."""
    pathlib.Path(folder, me).touch()
    deadline = time.monotonic() + 20
    while not pathlib.Path(folder, other).exists() and time.monotonic() < deadline:
        time.sleep(0.01)
    return pathlib.Path(folder, other).exists()


@haizen.options(batch_size=4)
def sizes(xs: list[int]) -> list[int]:
    return [len(xs)] * len(xs)


@haizen.options(batch_size=8, batch_delay=0.5)
def company(xs: list[float]) -> list[int]:
    return [len(xs)] * len(xs)


def risky(x: float) -> float:
    print("risking", x)
    if x == 13:
        os._exit(3)
    time.sleep(30 * (x == 30))
    return x


@dataclass
class Point:
    x: float
    y: float = 0


def point(x: float) -> Point:
    return Point(x, -x)


def height(point: Point) -> float:
    return point.y


def oddities(x: float) -> dict:
    return {
        "array": np.arange(6, dtype=np.int16).reshape(2, 3).T,
        "scalar": np.float32(x),
        "words": np.array(["a", "é"], object),
        "image": Image.new("RGB", (2, 1), "blue"),
        "pair": (1, b"\0"),
    }


def describe(value: dict) -> dict:
    kinds = {name: type(each).__name__ for name, each in value.items()}
    return {"kinds": kinds, "rest": {name: each for name, each in value.items() if name != "image"}}


class Reusing:
    """It fills one buffer for every call."""

    buffer = np.zeros(2)

    def predict(self, x: int) -> dict:
        self.buffer[:] = x
        return {"whole": self.buffer, "view": self.buffer[1:]}


state = {}


def unsafe(x: int, factor: int) -> int:
    state["factor"] = factor
    time.sleep(0.02)
    return x * state["factor"]


def grow(items: list, x: int) -> int:
    items.append(x)
    return len(items)


def only_odd(x: int):
    return x if x % 2 else None


def masked(x: int):
    return np.ma.masked_equal([x, 0], 0)
