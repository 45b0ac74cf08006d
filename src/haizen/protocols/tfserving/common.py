"""What TensorFlow Serving's routes in the front and its codecs in the worker share."""

from haizen.core.errors import BadInput
from haizen.core.predictor import DEFAULT_SIGNATURE, Description, Signature

REST_CODEC, GRPC_CODEC = "tfserving-rest", "tfserving-grpc"
METHOD_PREFIX = "tensorflow/serving/"

# Maps each dtype to its DataType, and to the field of a TensorProto that holds its values.
TYPES = {
    "float32": ("DT_FLOAT", "float_val"), "float64": ("DT_DOUBLE", "double_val"),
    "float16": ("DT_HALF", "half_val"), "int8": ("DT_INT8", "int_val"), "int16": ("DT_INT16", "int_val"),
    "int32": ("DT_INT32", "int_val"), "int64": ("DT_INT64", "int64_val"), "uint8": ("DT_UINT8", "int_val"),
    "uint16": ("DT_UINT16", "int_val"), "uint32": ("DT_UINT32", "uint32_val"),
    "uint64": ("DT_UINT64", "uint64_val"), "bool": ("DT_BOOL", "bool_val"),
    "object": ("DT_STRING", "string_val"),
}  # fmt: skip


class FailedPrecondition(BadInput):
    status = 412


def signatures_of(description: Description) -> dict[str, Signature]:
    """Returns the signatures by name. If none has the default name, the first gets it too, unless the model
    is a SavedModel with several to choose from.
    """
    named = {each.name: each for each in description.signatures}
    first = description.signatures[0]
    return named if first.has_loose_shapes and len(named) > 1 else {DEFAULT_SIGNATURE: first} | named


def find_signature(description: Description, name: str, over_grpc: bool) -> Signature:
    name, signatures = name or DEFAULT_SIGNATURE, signatures_of(description)
    if name in signatures:
        return signatures[name]
    others = f"The model has: {', '.join(signatures)}"
    if over_grpc:
        raise FailedPrecondition(f'Serving signature key "{name[:100]}" not found. {others}')
    raise BadInput(f'Serving signature name: "{name[:100]}" not found in signature def. {others}')
