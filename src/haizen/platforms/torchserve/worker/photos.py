"""The built-in handlers' ImageNet transform, with the fast decoder once it is seen to agree with it."""

import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from haizen.compiler.autotune.decoder import DecoderCheck
from haizen.core.tensors import Array
from haizen.modalities.image.decode import ImageFile
from haizen.tasks.common.images.config import ImageSettings
from haizen.tasks.common.images.image_fit import fit_image

IMAGENET = ImageSettings(256, (224, 224), "bilinear", (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
_SCALE = (1 / (255 * np.array(IMAGENET.std))).astype(np.float32).reshape(3, 1, 1)
_SHIFT = (np.array(IMAGENET.mean) / IMAGENET.std).astype(np.float32).reshape(3, 1, 1)
# Both resizers round once after each axis, so they may differ by 2/255, plus a margin for float32.
_ROUNDING = 2.01 * _SCALE
_SAME_PIXELS = 0.97  # The share of a segmenter's pixels whose class must agree.


class Photos:
    def __init__(self, check: DecoderCheck, model: Any) -> None:
        self._check, self.model = check, model
        # This decodes the last batch with the decoder that was not used.
        self._twin: Callable[[], Any] | None = None

    def batch(self, photos: Sequence[bytes], exact: Callable[[], Any]) -> Any:
        is_due = self._check.is_due(photos)
        used: Callable[[], Any] = exact
        other: Callable[[], Any] = functools.partial(_fast, photos, self._check.may_reduce)
        if self._check.is_fast:
            used, other = other, used
        self._twin = other if is_due and self._check.may_reduce else None
        batch = used()
        if is_due and not self._check.may_reduce:
            started = time.perf_counter()
            is_close = np.abs(batch.numpy() - other().numpy()) <= _ROUNDING
            self._check.record(is_close.all(axis=(1, 2, 3)).tolist(), time.perf_counter() - started)
        return batch

    def compare(self, answer: Any) -> None:
        """Checks the other decoder's classes against `answer`, the model's output for the last batch."""
        twin, self._twin = self._twin, None
        if twin:
            from haizen.compiler.autotune.modules.original import aside

            started = time.perf_counter()
            with aside(), torch.inference_mode():
                same = _classes(self.model(twin())) == _classes(answer)
            verdicts = same.reshape(len(same), -1).mean(axis=1) >= _SAME_PIXELS
            self._check.record(verdicts.tolist(), time.perf_counter() - started)


def _fast(photos: Sequence[bytes], may_reduce: bool) -> Any:
    """Decodes in NumPy, since PyTorch's threads would go on spinning on the cores that the engine needs."""
    batch = np.empty((len(photos), 3, *IMAGENET.crop), np.float32)
    for planes, photo in zip(batch, photos, strict=True):
        planes[...] = fit_image(photo if may_reduce else _at_full_size(photo), IMAGENET).transpose(2, 0, 1)
        planes *= _SCALE
        planes -= _SHIFT
    return torch.from_numpy(batch)


def _at_full_size(photo: bytes) -> Array:
    file = ImageFile(photo)
    return file.decode().rgb if file.orientation == 1 else np.asarray(file.upright())


def _classes(answer: Any) -> Any:
    """Takes the argmax in PyTorch, since --optimize treats a conversion to NumPy as use of the scores."""
    return (answer["out"] if isinstance(answer, dict) else answer).argmax(dim=1).numpy()
