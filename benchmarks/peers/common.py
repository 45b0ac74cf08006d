"""What the hand-written peers share: Pillow pre-processing with timm's geometry, and the top five."""

import io
import os
import sys

import numpy as np
from PIL import Image

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino_telemetry"] = None

MEAN = np.array([0.485, 0.456, 0.406], np.float32) * 255
SCALE = 1 / (np.array([0.229, 0.224, 0.225], np.float32) * 255)
CORES = len(os.sched_getaffinity(0))


def preprocess(data: bytes) -> np.ndarray:
    image = Image.open(io.BytesIO(data)).convert("RGB")
    width, height = image.size
    size = (235, int(235 * height / width)) if width <= height else (int(235 * width / height), 235)
    left, top = round((size[0] - 224) / 2), round((size[1] - 224) / 2)
    image = image.resize(size, Image.Resampling.BICUBIC).crop((left, top, left + 224, top + 224))
    planes = np.asarray(image).transpose(2, 0, 1).astype(np.float32, order="C")
    planes -= MEAN[:, None, None]
    planes *= SCALE[:, None, None]
    return planes[None]


def top_five(logits: np.ndarray) -> list[dict[str, float]]:
    scores = np.exp(logits[0] - logits.max())
    scores /= scores.sum()
    return [{"index": int(index), "score": float(scores[index])} for index in np.argsort(-scores)[:5]]


def compile_openvino(model, threads: int, streams: int = 1):
    import openvino

    settings = {"NUM_STREAMS": streams, "INFERENCE_NUM_THREADS": threads, "ENABLE_CPU_PINNING": False}
    return openvino.Core().compile_model(model, "CPU", settings | {"INFERENCE_PRECISION_HINT": "f32"})
