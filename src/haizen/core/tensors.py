"""Descriptions of tensors. The front reads these, so NumPy appears only in annotations."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

if TYPE_CHECKING:
    from numpy.typing import NDArray

    Array: TypeAlias = NDArray[Any]
else:
    Array = Any

Tensors: TypeAlias = dict[str, Array]
Shapes: TypeAlias = dict[str, tuple[int, ...]]

# Every numeric type that a request or a reply can hold.
ITEM_BYTES = {
    "bool": 1, "int8": 1, "int16": 2, "int32": 4, "int64": 8, "uint8": 1, "uint16": 2, "uint32": 4,
    "uint64": 8, "float16": 2, "float32": 4, "float64": 8,
}  # fmt: skip


@dataclass(frozen=True)
class TensorSpec:
    name: str
    dtype: str  # A NumPy name; "object" holds strings.
    shape: tuple[int | None, ...] | None  # A size of None matches any size, and a shape of None any rank.
    holds_bytes: bool = False  # Whether its strings are arbitrary bytes, as TensorFlow's are, and not text.
    is_optional: bool = False
    node: str = ""  # The graph's own name for the tensor, if that differs from `name`.

    def accepts(self, shape: Sequence[int]) -> bool:
        if self.shape is None:
            return True
        if len(shape) != len(self.shape):
            return False
        # Every request runs this, and a loop is faster than `all`.
        for axis, expected in enumerate(self.shape):
            if expected is not None and expected != shape[axis]:
                return False
        return True

    @property
    def shape_text(self) -> str:
        if self.shape is None:
            return "any shape"
        return "[" + ", ".join("?" if size is None else str(size) for size in self.shape) + "]"

    def __str__(self) -> str:
        return f"{self.name!r} ({'string' if self.dtype == 'object' else self.dtype} {self.shape_text})"
