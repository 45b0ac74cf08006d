"""Classify and regress: tf.Examples in, classes or numbers out."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from haizen.core.errors import BadInput, TooLarge
from haizen.core.predictor import Call, Signature
from haizen.core.settings import MB
from haizen.core.tensors import Array, Tensors
from haizen.modalities.conversions import convert_each
from haizen.modalities.tensor.arrays import is_base64, strings_array, to_tensors
from haizen.modalities.tensor.instances import stacked
from haizen.modalities.tensor.raw_tensors import as_bytes
from haizen.modalities.tensor_view import outputs_of
from haizen.protocols.protos import tensorflow
from haizen.serialization.bounds import MAX_GRAPH_INSTANCES, check_count
from haizen.serialization.text import decode_base64, preview

_MAX_REPEATED_BYTES = 100 * MB
_LISTS = {float: "float_list", int: "int64_list", bool: "int64_list", bytes: "bytes_list"}


def example_from_json(features: Any) -> Any:
    """Builds a tf.Example, taking each feature's type from its JSON values."""
    if not isinstance(features, dict):
        raise BadInput(f"an example must be an object of features; got {preview(features)}")
    example = tensorflow.Example()
    for name, given in features.items():
        values = [_plain(each) for each in (given if isinstance(given, list) else [given])]
        kinds = {_LISTS.get(type(value)) for value in values}
        if None in kinds or len(kinds) > 1:
            raise BadInput(f"feature {preview(name)} must hold only floats, only integers or only strings")
        try:
            feature = example.features.feature[name]
            for kind in kinds:
                getattr(feature, str(kind)).value.extend(int(v) if type(v) is bool else v for v in values)
        except ValueError as error:
            raise BadInput(f"feature {preview(name)} cannot be stored: {str(error)[:100]}") from None
    return example


def _plain(value: Any) -> Any:
    return (
        decode_base64(value["b64"])
        if is_base64(value)
        else as_bytes(value)
        if isinstance(value, str)
        else value
    )


def call_with_examples(signature: Signature, examples: Sequence[Any], context: Any) -> Call:
    if not examples:
        raise BadInput("there is no example; send at least one")
    check_count(len(examples), MAX_GRAPH_INSTANCES, "examples")
    shared = context.SerializeToString()  # Concatenated protobuf messages merge, and the later one wins.
    if len(shared) * len(examples) > _MAX_REPEATED_BYTES:
        raise TooLarge(
            f"the context, once for each example, is over the limit of {_MAX_REPEATED_BYTES // MB} MB"
        )
    specs = signature.inputs
    if len(specs) == 1 and specs[0].holds_bytes and _takes_examples(signature, examples[0]):
        serialized = strings_array([shared + example.SerializeToString() for example in examples])
        return Call(signature, [{specs[0].name: serialized}], {})
    rows = [_features(context) | _features(example) for example in examples]
    if signature.takes == "tensors":
        rows = [{name: _shaped(name, values, signature) for name, values in row.items()} for row in rows]
        return Call(signature, [to_tensors(columns, signature) for columns in stacked(rows, signature)], {})
    rows = [{name: values[0] if len(values) == 1 else values for name, values in row.items()} for row in rows]
    if signature.takes in ("arguments", "rows"):
        return Call(signature, convert_each(rows, "arrays", signature), {})
    if any([type(value) for value in row.values()] != [bytes] for row in rows):
        raise BadInput(f"each example must have one feature, with one string: the {signature.takes}")
    return Call(signature, convert_each([next(iter(row.values())) for row in rows], "blob", signature), {})


def _takes_examples(signature: Signature, example: Any) -> bool:
    name = signature.inputs[0].name
    return signature.method.endswith(("/classify", "/regress")) or name not in example.features.feature


def _features(example: Any) -> dict[str, Any]:
    found = example.features.feature.items()
    return {name: getattr(f, kind).value[:] if (kind := f.WhichOneof("kind")) else [] for name, f in found}


def _shaped(name: str, values: list[Any], signature: Signature) -> Any:
    """Reshapes a feature, which is always flat, to one row of the input's shape."""
    shape = next((spec.shape for spec in signature.inputs if spec.name == name), None)
    if shape is None:
        return values[0] if len(values) == 1 else values
    try:
        return strings_array(values).reshape([size or -1 for size in shape[1:]]).tolist()
    except ValueError:
        raise BadInput(
            f"feature {name!r} has {len(values)} values, which do not fill one row of {list(shape)}"
        ) from None


def classes_of(call: Call, answers: list[Any], count: int) -> list[list[tuple[str, float]]]:
    outputs = _joined(call, answers)
    labels = next((outputs[name] for name in ("classes", "labels", "label") if name in outputs), None)
    scores = next((outputs[name] for name in ("scores", "score") if name in outputs), None)
    floats = [array for array in outputs.values() if array.dtype.kind == "f"]
    scores = floats[0] if scores is None and len(floats) == 1 else scores
    labels = labels if labels is not None and labels.dtype.hasobject else None
    shapes = {array.shape for array in (labels, scores) if array is not None}
    shape = shapes.pop() if len(shapes) == 1 else ()
    if shape[:1] != (count,) or len(shape) > 2:
        raise _misfit("classify", f"classes or scores of shape [{count}, N]", outputs)
    names = np.full(shape, "", object) if labels is None else labels
    numbers = np.zeros(shape) if scores is None else scores
    return [
        [(as_bytes(name).decode(errors="replace"), float(score)) for name, score in zip(*row, strict=True)]
        for row in zip(names.reshape(count, -1).tolist(), numbers.reshape(count, -1).tolist(), strict=True)
    ]


def values_of(call: Call, answers: list[Any], count: int) -> list[float]:
    if call.signature.gives == "value" and all(isinstance(each, int | float | np.number) for each in answers):
        return [float(each) for each in answers]
    outputs = _joined(call, answers)
    found: Array | None = next(iter(outputs.values())) if len(outputs) == 1 else outputs.get("outputs")
    if found is None or found.shape not in ((count,), (count, 1)) or found.dtype.hasobject:
        raise _misfit("regress", f"one output of numbers with shape [{count}] or [{count}, 1]", outputs)
    return found.astype(np.float64).ravel().tolist()


def _joined(call: Call, answers: list[Any]) -> Tensors:
    if call.signature.gives != "tensors" or len(answers) == 1:
        return outputs_of(call, answers)
    return {name: np.concatenate([np.atleast_1d(each[name]) for each in answers]) for name in answers[0]}


def _misfit(method: str, expected: str, outputs: Tensors) -> BadInput:
    given = ", ".join(f"{name!r} {list(array.shape)}" for name, array in outputs.items())
    return BadInput(f"{method} needs {expected}, but this signature gives {given}; use predict")
