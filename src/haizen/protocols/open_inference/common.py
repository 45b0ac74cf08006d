"""What the Open Inference Protocol's routes in the front and its codecs in the worker share."""

from haizen.core.errors import NotFound
from haizen.core.predictor import Description, Signature

REST_CODEC, GRPC_CODEC = "open-inference-rest", "open-inference-grpc"
GRPC_STREAM = "stream"
HEADER_LENGTH = b"inference-header-content-length"

DATATYPES = {
    "bool": "BOOL", "int8": "INT8", "int16": "INT16", "int32": "INT32", "int64": "INT64", "uint8": "UINT8",
    "uint16": "UINT16", "uint32": "UINT32", "uint64": "UINT64", "float16": "FP16", "float32": "FP32",
    "float64": "FP64", "object": "BYTES",
}  # fmt: skip


def find_signature(description: Description, name: str) -> Signature:
    """Finds a signature by name. The protocol has none, so clients address one as NAME:SIGNATURE."""
    for each in description.signatures:
        if name in ("", each.name):
            return each
    names = ", ".join(each.name for each in description.signatures)
    raise NotFound(f"there is no signature {name[:100]!r}; this model has: {names}")
