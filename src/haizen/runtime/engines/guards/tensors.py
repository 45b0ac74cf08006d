"""Questions about the operations and tensors of an OpenVINO graph."""

from typing import Any

CONVERSIONS = ("Convert", "ConvertLike")
_KEEP_THEIR_VALUES = (*CONVERSIONS, "Broadcast", "Identity", "Reshape", "Squeeze", "Unsqueeze")


def operands_of(operation: Any) -> list[Any]:
    """Returns the operands whose values reach the result. The others supply only a type or bounds."""
    reads_one = operation.get_type_name() in ("ConvertLike", "Slice", "StridedSlice")
    return list(operation.input_values())[: 1 if reads_one else None]


def origin_of(tensor: Any) -> Any:
    """Returns the operation that computed a tensor's values, looking back through casts and reshapes."""
    operation = tensor.get_node()
    while operation.get_type_name() in _KEEP_THEIR_VALUES:
        operation = operation.input_value(0).get_node()
    return operation


def static_size(tensor: Any, axis: int) -> int | None:
    shape = tensor.get_partial_shape()
    return shape[axis].get_length() if shape.rank.is_static and shape[axis].is_static else None


def is_integer(tensor: Any) -> bool:
    return str(tensor.get_element_type().get_type_name()).rstrip("0123456789") in ("i", "u")


def is_wide(tensor: Any) -> bool:
    return is_integer(tensor) and bool(tensor.get_element_type().bitwidth >= 32)


def is_float64(tensor: Any) -> bool:
    return bool(tensor.get_element_type().get_type_name() == "f64")
