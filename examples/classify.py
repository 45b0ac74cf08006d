"""Your own logic around a compiled model.

haizen serve examples/classify.py
curl --data-binary @cat.jpg "localhost:8080/predict?at_least=0.5"
"""

from PIL.Image import Image

import haizen

resnet = haizen.load("hf:timm/resnet50.a1_in1k")


def predict(photo: Image, at_least: float = 0.3) -> str:
    """What the photo shows, if the model is sure enough."""
    best = resnet(photo, top_k=1)[0]
    return best["label"] if best["score"] >= at_least else "unsure"
