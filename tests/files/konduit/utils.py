"""What the tutorial's scripts import by this name, written as it would have been in 2019."""

import base64
import io

import numpy as np
from PIL import Image


def to_base_64(path):
    with open(path, "rb") as file:  # noqa: PTH123
        return base64.b64encode(file.read()).decode()


def base64_to_ndarray(text):
    data = np.fromstring(base64.b64decode(text), np.uint8)
    return np.array(Image.open(io.BytesIO(data.tostring())).convert("RGB"))
