"""How any signature looks to a protocol that has only tensors, and how tensors look in JSON."""

from haizen.core.modality import modality_named
from haizen.core.predictor import Signature
from haizen.core.task_schema import Schema, array_of, object_of, strings
from haizen.core.tensors import TensorSpec

# A function's answer has no declared type, so any answer but arrays comes back in an output of this name.
OUTPUT = "output"


def tensor_inputs(signature: Signature) -> tuple[TensorSpec, ...]:
    return modality_named(signature.takes).tensor_inputs(signature)


def tensor_outputs(signature: Signature) -> tuple[TensorSpec, ...]:
    if signature.gives == "tensors" or signature.outputs:
        return signature.outputs
    return signature.schema.outputs or (strings("body" if signature.gives == "reply" else OUTPUT),)


def tensors_schema(specs: tuple[TensorSpec, ...], skip: int = 0) -> Schema:
    return object_of(**{spec.name: tensor_schema(spec, skip) for spec in specs})


def tensor_schema(spec: TensorSpec, skip: int) -> Schema:
    if spec.shape is None:
        return {}
    schema: Schema = {"type": {"object": "string", "bool": "boolean"}.get(spec.dtype, "integer")}
    if spec.dtype.startswith("float"):
        schema = {"anyOf": [{"type": "number"}, {"enum": ["NaN", "Infinity", "-Infinity"]}]}
    for size in reversed(spec.shape[skip:]):
        schema = array_of(schema) | ({"minItems": size, "maxItems": size} if size else {})
    return schema
