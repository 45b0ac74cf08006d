"""An embedding as an answer. It stays an array until a protocol writes it."""

from typing import Any

import msgspec
import numpy as np
import orjson

from haizen.core.errors import ModelError
from haizen.core.tensors import Array


class Vector(np.ndarray[Any, np.dtype[np.float32]]):
    """Finite float32 numbers along one axis, which can therefore be written without another look at them."""

    def as_json(self) -> msgspec.Raw:
        """Writes the fewest digits that read back as the same float32."""
        written = orjson.dumps(np.ascontiguousarray(self), option=orjson.OPT_SERIALIZE_NUMPY)
        # These digits round to another float32 by way of a double, which is how most clients read them.
        return msgspec.Raw(written.replace(b"7.038531e-26", b"7.0385307e-26"))


def checked_vector(numbers: Array) -> Vector:
    """Returns a copy, since a view would keep the outputs of its whole run in memory."""
    vector = numbers.astype(np.float32)
    if not np.isfinite(vector).all():
        raise ModelError("the model's vector for this input is not finite")
    return vector.view(Vector)


def listed(answer: Any) -> Any:
    """Returns a vector as a list, and any other answer as it is."""
    return answer.tolist() if type(answer) is Vector else answer
