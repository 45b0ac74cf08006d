"""Three steps of three weights, and each three called from one function."""

import os

import numpy as np
from PIL import Image

import haizen


def crop(photo: Image.Image, box: list[float]) -> Image.Image:
    return photo.crop([round(edge) for edge in box])


class DetectCropClassify:
    def load(self):
        self.detect, self.classify = (
            haizen.load(os.environ["DETECTOR"]),
            haizen.load(os.environ["CLASSIFIER"]),
        )

    def predict(self, photo: Image.Image):
        faces = self.detect(np.asarray(photo), top_k=3)
        return self.classify.batch([np.asarray(crop(photo, face["box"])) for face in faces], top_k=1)


def shrink(photo: Image.Image) -> np.ndarray:
    return np.asarray(photo.reduce(4))


def grey(pixels: np.ndarray) -> np.ndarray:
    return pixels.mean(axis=2)


def histogram(levels: np.ndarray) -> np.ndarray:
    return np.histogram(levels, 8, (0, 256))[0]


def shrink_grey_histogram(photo: Image.Image) -> np.ndarray:
    return histogram(grey(shrink(photo)))


def nothing(x: int) -> int:
    return x


def nothing_thrice(x: int) -> int:
    return nothing(nothing(nothing(x)))
