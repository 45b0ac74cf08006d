"""How a signature that takes files, text or arguments looks to a protocol that has only tensors."""

from haizen.core.columns import Column
from haizen.core.predictor import Signature
from haizen.core.tensors import TensorSpec

# A function's answer has no declared type. This is how anything but arrays comes back.
OUTPUT = "output"
_TABLE = "input"  # Rows whose columns have no names. Any other name does as well.
_COLUMN_TYPES = {"number": "float64", "integer": "int64", "boolean": "bool"}


def _strings(name: str, rank: int = 1) -> TensorSpec:
    return TensorSpec(name, "object", (None,) * rank, holds_bytes=True)


_INPUTS = {"image": "image", "text": "text", "request": "body"}
_OUTPUTS = {
    "classes": (
        _strings("label", 2),
        TensorSpec("index", "int64", (None, None)),
        TensorSpec("score", "float32", (None, None)),
    ),
    # Rows are filled up to the longest, and `count` says how many boxes of each are real.
    "boxes": (
        _strings("label", 2),
        TensorSpec("index", "int64", (None, None)),
        TensorSpec("score", "float32", (None, None)),
        TensorSpec("box", "float32", (None, None, 4)),
        TensorSpec("count", "int64", (None,)),
    ),
    "vector": (TensorSpec("embedding", "float32", (None, None)),),
    "reply": (_strings("body"),),
}


def tensor_inputs(signature: Signature) -> tuple[TensorSpec, ...]:
    """The first axis counts instances. An array parameter is the exception: it takes its tensor whole."""
    if signature.takes == "tensors":
        return signature.inputs
    if signature.takes == "rows":
        return _of_columns(signature.columns)
    if signature.takes != "arguments":
        return (_strings(_INPUTS[signature.takes]),)
    return tuple(
        TensorSpec(each.name, "float32", None) if each.takes == "array" else _strings(each.name)
        for each in signature.parameters
    )


def _of_columns(columns: tuple[Column, ...]) -> tuple[TensorSpec, ...]:
    if not columns:
        return (_strings(_TABLE),)
    if not columns[0].name:
        is_numeric = all(each.kind in _COLUMN_TYPES or not each.is_used for each in columns)
        return (TensorSpec(_TABLE, "float64" if is_numeric else "object", (None, len(columns))),)
    return tuple(
        TensorSpec(each.name, _COLUMN_TYPES.get(each.kind, "object"), (None,))
        for each in columns
        if each.is_used
    )


def tensor_outputs(signature: Signature) -> tuple[TensorSpec, ...]:
    return (
        signature.outputs
        if signature.gives == "tensors" or (signature.takes == "rows" and signature.outputs)
        else _OUTPUTS.get(signature.gives, (_strings(OUTPUT),))
    )
