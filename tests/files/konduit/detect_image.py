"""Counts faces with the ONNX model and nothing of haizen's. It finds the model from the working folder."""

import numpy as np
import onnxruntime
from PIL import Image
from utils import base64_to_ndarray

options = onnxruntime.SessionOptions()
options.log_severity_level = 3
session = onnxruntime.InferenceSession(
    "./Ultra-Light-Fast-Generic-Face-Detector-1MB/models/onnx/version-RFB-640.onnx", options
)

image = base64_to_ndarray(image)  # noqa: F821
pixels = np.array(Image.fromarray(image).resize((640, 480), Image.Resampling.BILINEAR), np.float)
scores, boxes = session.run(None, {"input": np.float32((pixels - 127) / 128).transpose(2, 0, 1)[None]})
best = np.argsort(-scores[0, :, 1], kind="stable")[:200]
left, count = boxes[0, best[scores[0, best, 1] > 0.7]], 0
while len(left):
    shared = np.prod((np.minimum(left[0, 2:], left[:, 2:]) - np.maximum(left[0, :2], left[:, :2])).clip(0), 1)
    areas = np.prod(left[:, 2:] - left[:, :2], 1)
    left, count = left[shared / (areas + areas[0] - shared) <= 0.3], count + 1
num_boxes = str(count)
