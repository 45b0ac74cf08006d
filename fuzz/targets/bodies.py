"""Request bodies: every codec against every kind of model, and what SageMaker's toolkits read."""

import functools
import importlib

from readers import Reader
from request_bodies import CSV, JSON, MODELS, ROUTES, status_of

from haizen.platforms.sagemaker.worker import media

# The worker imports these on first use, which would be too late for atheris to follow them.
for _module in (
    "platforms.konduit.worker.codec",
    "platforms.sagemaker.worker.codec",
    "platforms.vertex.worker.codec",
    "platforms.torchserve.worker.codec",
    "protocols.cohere.worker.codec",
    "protocols.huggingface.worker.codec",
    "protocols.openai.worker.codec",
    "protocols.tfserving.worker.grpc",
    "protocols.open_inference.worker.rest",
    "protocols.open_inference.worker.grpc",
):
    importlib.import_module(f"haizen.{_module}")

READERS = [
    Reader(f"{model} over {name}", functools.partial(status_of, model, name), bodies, refusal=())
    for name, (_, bodies) in ROUTES.items()
    for model in MODELS
] + [
    Reader(
        f"SageMaker's {kind} as {dtype}",
        functools.partial(media.decode, content_type=kind, dtype=dtype),
        ROUTES["sagemaker csv" if kind == CSV else "sagemaker"][1],
    )
    for kind in (JSON, CSV, media.NPZ)
    for dtype in (None, "float32")
]
