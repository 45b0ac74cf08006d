"""`haizen.load`: a compiled model, in the caller's own process."""

import json
import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from haizen.core import strict
from haizen.core.bare_graph import IN_LOAD, advise_on_raw_input
from haizen.core.errors import BadInput
from haizen.core.model_spec import CompileOrder, ModelSpec
from haizen.core.predictor import PREDICTORS, Call, Launch, Predictor, Signature
from haizen.core.settings import Pooling
from haizen.host import child
from haizen.host.quiet import disable_telemetry
from haizen.modalities.conversions import convert
from haizen.modalities.json_object.fields import as_json_value, split_parameters, with_fields
from haizen.modalities.tensor_view import signature_taking
from haizen.modalities.vectors import listed
from haizen.serialization.instances import each_instance
from haizen.tasks.base import TASKS

_TAKEN_BY_EVERY_MODEL = ("top_k", "threshold", "draw")
_WARNINGS = {
    "truncated": "the text was longer than the model reads, and was cut to {}",
    "resized": "the picture was resized for the model, to {}",
}


class Model:
    """What `load` returns. It is thread-safe, and raises `BadInput` for an input that does not fit.

    An input is an image (a file's bytes, a `pathlib.Path`, a PIL image or a uint8 array), a string, a row, a
    table of rows, a dict of fields, or an array or a dict of arrays, as the model takes. The answer is what
    `/predict` gives; a table's is a list, and a bare graph's is a dict of arrays.
    """

    def __init__(self, predictor: Predictor) -> None:
        self._predictor = predictor
        self.build = predictor.description.build

    def __call__(self, input: Any, *, signature: str | None = None, **parameters: Any) -> Any:
        """The parameters are those of `/predict`, such as `top_k`, `threshold`, `draw` or `dimensions`."""
        return self.batch([input], signature=signature, **parameters)[0]

    predict = __call__

    def batch(self, inputs: Sequence[Any], *, signature: str | None = None, **parameters: Any) -> list[Any]:
        """One answer for each input, in order. A keyword may also give a field that all the inputs share."""
        signatures = {each.name: each for each in self._predictor.description.signatures}
        if signature is not None and signature not in signatures:
            raise ValueError(f"there is no signature {signature!r}; this model has: {', '.join(signatures)}")
        if isinstance(inputs, str | bytes | Mapping):
            raise TypeError("batch takes a list of inputs; for one, call the model itself")
        chosen = signatures[signature or next(iter(signatures))]
        # Iterating a DataFrame gives its column names.
        if chosen.takes == "rows" and hasattr(inputs, "iloc"):
            return list(self(inputs, **parameters))
        if signature is None and isinstance(inputs, Sequence) and inputs and isinstance(inputs[0], Mapping):
            found = signature_taking(self._predictor.description, chosen, inputs[0].keys())
            chosen = found if found.schema.instance else chosen
        shared, parameters = split_parameters(_given(parameters, chosen), chosen)
        try:
            instances = each_instance(inputs, lambda one: _instance(with_fields(one, shared, chosen), chosen))
        except BadInput as error:
            advise_on_raw_input(error, self._predictor.description, IN_LOAD)
            raise
        call = Call(chosen, instances, parameters)
        (answers,) = self._predictor.predict([call], alone=True)
        if isinstance(answers, Exception):
            raise answers
        if unseen := call.notices.get("unseen"):
            names = ", ".join(map(unquote, unseen.split(",")))
            warnings.warn(f"the model has not seen a category that was given in: {names}", stacklevel=2)
        for name, words in _WARNINGS.items():
            if notice := call.notices.get(name):
                warnings.warn(words.format(notice), stacklevel=2)
        return list(map(listed, answers)) if chosen.gives == "vector" else answers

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


def _given(parameters: Mapping[str, Any], signature: Signature) -> dict[str, Any]:
    """Leaves out the parameters that are None, and refuses one that the model would ignore."""
    schema = signature.schema
    known = [*(each.name for each in schema.parameters), *schema.instance.get("properties", ())]
    for name in parameters.keys() - {*known, *_TAKEN_BY_EVERY_MODEL}:
        raise TypeError(f"the model has no parameter {name!r}; {strict.hint(name, known, 'parameters')}")
    return {name: as_json_value(value) for name, value in parameters.items() if value is not None}


def _instance(given: Any, signature: Signature) -> Any:
    if isinstance(given, Path | bytes | bytearray) and signature.takes != "tensors":
        return convert(given.read_bytes() if isinstance(given, Path) else bytes(given), "blob", signature)
    has_fields = signature.schema.instance and isinstance(given, Mapping)
    return convert(as_json_value(given) if has_fields else given, "python", signature)
