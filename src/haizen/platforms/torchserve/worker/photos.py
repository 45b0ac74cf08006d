"""The built-in handlers' ImageNet transform, with the fast decoder once it is seen to keep the answers."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from haizen.learning.decoder import DecoderCheck
from haizen.tasks.config import ImageSettings
from haizen.tasks.image_fit import fit_image

IMAGENET = ImageSettings(256, (224, 224), "bilinear", (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
_SCALE = (1 / (255 * np.array(IMAGENET.std))).astype(np.float32).reshape(3, 1, 1)
_SHIFT = (np.array(IMAGENET.mean) / IMAGENET.std).astype(np.float32).reshape(3, 1, 1)
_SAME_PIXELS = 0.97  # Of a segmenter's classes.


class Photos:
    def __init__(self, check: DecoderCheck, model: Any) -> None:
        self._check, self.model = check, model
        self._twin: Callable[[], Any] | None = None  # The last batch, decoded the other way.

    def batch(self, photos: Sequence[bytes], exact: Callable[[], Any]) -> Any:
        is_due = self._check.is_due(photos)
        used, other = exact, lambda: _fast(photos)
        if self._check.is_fast:
            used, other = other, used
        self._twin = other if is_due else None
        return used()

    def compare(self, answer: Any) -> None:
        """Call with the model's answer to the last batch."""
        twin, self._twin = self._twin, None
        if twin:
            from haizen.learning.modules.original import aside

            started = time.perf_counter()
            with aside(), torch.inference_mode():
                same = _classes(self.model(twin())) == _classes(answer)
            verdicts = same.reshape(len(same), -1).mean(axis=1) >= _SAME_PIXELS
            self._check.record(verdicts.tolist(), time.perf_counter() - started)


def _fast(photos: Sequence[bytes]) -> Any:
    """In NumPy, since PyTorch's threads would then spin on the cores that the engine needs."""
    batch = np.empty((len(photos), 3, *IMAGENET.crop), np.float32)
    for planes, photo in zip(batch, photos, strict=True):
        planes[...] = fit_image(photo, IMAGENET).transpose(2, 0, 1)
        planes *= _SCALE
        planes -= _SHIFT
    return torch.from_numpy(batch)


def _classes(answer: Any) -> Any:
    """Ranked by PyTorch, since --optimize takes a conversion to NumPy for a use of the numbers."""
    return (answer["out"] if isinstance(answer, dict) else answer).argmax(dim=1).numpy()
