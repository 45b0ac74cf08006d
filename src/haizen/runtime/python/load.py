"""`haizen.load`: a compiled model, in the caller's own process."""

import json
import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from haizen.core import strict
from haizen.core.errors import BadInput
from haizen.core.model_spec import CompileOrder, ModelSpec
from haizen.core.predictor import PREDICTORS, Call, Launch, Predictor, Signature
from haizen.core.settings import Pooling
from haizen.host import child
from haizen.host.quiet import disable_telemetry
from haizen.modalities.conversions import convert
from haizen.serialization.instances import each_instance
from haizen.tasks.base import TASKS

_WARNINGS = {
    "truncated": "the text was longer than the model reads, and was cut to {}",
    "resized": "the picture was resized for the model, to {}",
}


class Model:
    """What `load` returns. It is thread-safe, and raises `BadInput` for an input that does not fit.

    An input is an image (a file's bytes, a `pathlib.Path`, a PIL image or a uint8 array), a string, a row, a
    table of rows, or an array or a dict of arrays, as the model takes. The answer is what `/predict` gives;
    a table's is a list, and a bare graph's is a dict of arrays.
    """

    def __init__(self, predictor: Predictor) -> None:
        self._predictor = predictor
        self.build = predictor.description.build

    def __call__(
        self,
        input: Any,
        *,
        top_k: int | None = None,
        threshold: float | None = None,
        draw: bool = False,
        signature: str | None = None,
    ) -> Any:
        return self.batch([input], top_k=top_k, threshold=threshold, draw=draw, signature=signature)[0]

    predict = __call__

    def batch(
        self,
        inputs: Sequence[Any],
        *,
        top_k: int | None = None,
        threshold: float | None = None,
        draw: bool = False,
        signature: str | None = None,
    ) -> list[Any]:
        """One answer for each input, in order."""
        signatures = {each.name: each for each in self._predictor.description.signatures}
        if signature is not None and signature not in signatures:
            raise ValueError(f"there is no signature {signature!r}; this model has: {', '.join(signatures)}")
        if isinstance(inputs, str | bytes):
            raise TypeError("batch takes a list of inputs; for one, call the model itself")
        chosen = signatures[signature or next(iter(signatures))]
        # Iterating a DataFrame gives its column names.
        if chosen.takes == "rows" and hasattr(inputs, "iloc"):
            return list(self(inputs, top_k=top_k))
        instances = each_instance(inputs, lambda given: _instance(given, chosen))
        asked = {"top_k": top_k, "threshold": threshold, "draw": draw or None}
        parameters = {name: value for name, value in asked.items() if value is not None}
        call = Call(chosen, instances, parameters)
        (answers,) = self._predictor.predict([call], alone=True)
        if isinstance(answers, Exception):
            raise answers
        if unseen := call.notices.get("unseen"):
            listed = ", ".join(map(unquote, unseen.split(",")))
            warnings.warn(f"the model has not seen a category that was given in: {listed}", stacklevel=2)
        for name, words in _WARNINGS.items():
            if notice := call.notices.get(name):
                warnings.warn(words.format(notice), stacklevel=2)
        return answers

    def __repr__(self) -> str:
        signature = self._predictor.description.signatures[0]
        return f"<haizen.Model: {signature.takes} in, {signature.gives} out, {self.build}>"


def load(
    source: str | os.PathLike[str],
    *,
    samples: str | os.PathLike[str] | None = None,
    min_agreement: float | None = None,
    batch_sizes: Sequence[int] = (),
    input_shapes: Mapping[str, Sequence[int]] | Sequence[Mapping[str, Sequence[int]]] | None = None,
    task: str | None = None,
    pooling: Pooling | None = None,
    normalize: bool | None = None,
    detection: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    pixel_range: tuple[float, float] | None = None,
    preprocess: str | os.PathLike[str] | None = None,
    labels: str | os.PathLike[str] | Sequence[str] | None = None,
    architecture: str | None = None,
    exact_decoding: bool = False,
) -> Model:
    """Compile a model for this machine, or take it from the cache, as `haizen serve` would."""
    if task is not None and task not in TASKS.names():
        raise ValueError(f"task must be one of {', '.join(TASKS.names())}; got {task!r}")
    if isinstance(detection, Mapping):
        detection = json.dumps(dict(detection))
    if labels is not None:
        labels = os.fspath(labels) if isinstance(labels, str | os.PathLike) else json.dumps(list(labels))
    spec = ModelSpec(
        source=os.fspath(source),
        samples=None if samples is None else os.fspath(samples),
        min_agreement=min_agreement,
        batch_sizes=tuple(batch_sizes),
        input_shapes=None if input_shapes is None else json.dumps(input_shapes),
        task=task,
        pooling=pooling,
        normalize=normalize,
        detection=None if detection is None else os.fspath(detection),
        pixel_range=pixel_range,
        preprocess=None if preprocess is None else os.fspath(preprocess),
        labels=labels,
        architecture=architecture,
        exact_decoding=exact_decoding,
    )
    try:
        spec = strict.convert(spec.given(), ModelSpec)
    except BadInput as error:
        raise ValueError(str(error)) from None
    return Model(load_predictor(CompileOrder(Path(source).name, spec)))


def load_predictor(order: CompileOrder) -> Predictor:
    launch = child.call("prepare-model", order, Launch)
    disable_telemetry()
    return PREDICTORS[launch.predictor](**launch.arguments, is_always_alone=True)


def _instance(given: Any, signature: Signature) -> Any:
    if isinstance(given, Path | bytes | bytearray) and signature.takes != "tensors":
        return convert(given.read_bytes() if isinstance(given, Path) else bytes(given), "blob", signature)
    return convert(given, "python", signature)
