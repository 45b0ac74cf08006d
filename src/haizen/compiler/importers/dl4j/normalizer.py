"""normalizer.bin: how the features, and perhaps the labels, were scaled in training."""

from typing import NamedTuple

import numpy as np
import onnx

from haizen.compiler.importers.dl4j.archive import NORMALIZER
from haizen.compiler.importers.dl4j.builder import Builder, Value, per_channel
from haizen.core.errors import BadInput, SetupError
from haizen.core.tensors import Array
from haizen.modalities.tensor.nd4j import Nd4jReader

_LEAST_SPREAD = 1e-5  # ND4J's EPS_THRESHOLD.
# At this many spreads from zero, float32 rounds a feature by about a ten-thousandth of its spread.
_FARTHEST_IN_FLOAT32 = 1000


class Scaling(NamedTuple):
    """Maps the range from `origin` to `origin + spread` onto `low` to `high`, for each feature or channel."""

    origin: Array
    spread: Array
    low: float = 0
    high: float = 1

    @property
    def needs_doubles(self) -> bool:
        """Whether a feature lies too far from zero for float32, as a time in epoch seconds may."""
        return bool((np.abs(self.origin) > _FARTHEST_IN_FLOAT32 * self.spread).any())

    def applied(self, graph: Builder, x: Value, width: int | None, is_double: bool = False) -> Value:
        """Adds the scaling to the graph. The result is float32, even if the input is a double."""
        if width and self.origin.ndim and width != len(self.origin):
            raise SetupError(
                f"{NORMALIZER} was fitted to {len(self.origin)} features, but the input has {width}"
            )
        origin = per_channel(self.origin, x.rank).astype(np.float64 if is_double else np.float32)
        x = graph.node("Sub", x if width else self._checked(graph, x), graph.constant(origin))
        x = graph.node("Cast", x, to=onnx.TensorProto.FLOAT) if is_double else x
        x = graph.node("Mul", x, per_channel((self.high - self.low) / self.spread, x.rank))
        return graph.node("Add", x, self.low) if self.low else x

    def reverted(self, graph: Builder, x: Value) -> Value:
        x = graph.node("Sub", self._checked(graph, x), self.low)
        x = graph.node("Mul", x, per_channel(self.spread / (self.high - self.low), x.rank))
        return graph.node("Add", x, per_channel(self.origin, x.rank))

    def _checked(self, graph: Builder, x: Value) -> Value:
        if not self.origin.ndim:
            return x
        misfit = graph.node("Sub", graph.sizes_of(x, 1, 2), np.array([len(self.origin)], np.int64))
        return graph.only_if_zero(x, misfit, f"{NORMALIZER} was fitted to {len(self.origin)} features")


class Normalizer(NamedTuple):
    kind: str
    features: Scaling
    labels: Scaling | None = None


def read_normalizer(data: bytes) -> Normalizer:
    reader = Nd4jReader(data)
    try:
        if not data.startswith(b"\0\x0aNORMALIZER\0\0\0\x01"):
            raise BadInput("it does not start as NormalizerSerializer writes it")
        reader.numbers("u1", 16)
        normalizer = _of_kind(reader.text(), reader)
        reader.expect_the_end()
    except BadInput as error:
        raise SetupError(f"{NORMALIZER}: {error}") from error
    return normalizer


def _of_kind(kind: str, reader: Nd4jReader) -> Normalizer:
    if kind == "IMAGE_MIN_MAX":
        low, high, brightest = reader.numbers(">f8", 3).tolist()
        return Normalizer(kind, Scaling(np.array(0.0), np.array(brightest), low, high))
    if kind not in ("STANDARDIZE", "MIN_MAX"):
        raise SetupError(f"haizen does not support DL4J's normalizer {kind[:40]}")
    has_labels = bool(reader.numbers("u1")[0])
    low, high = reader.numbers(">f8", 2).tolist() if kind == "MIN_MAX" else (0, 1)

    def scaling() -> Scaling:
        """Reads two arrays: a mean and a deviation, or a minimum and a maximum."""
        first, second = (reader.array().ravel().astype(np.float64) for _ in range(2))
        if first.shape != second.shape:
            raise BadInput("its statistics differ in length")
        if kind == "MIN_MAX":
            spread = np.maximum(second - first, _LEAST_SPREAD)
        else:  # ND4J's StandardizeStrategy replaces a deviation this close to 0 with 1.
            spread = np.where(second <= _LEAST_SPREAD, 1.0, second)
        return Scaling(first, spread, low, max(high, low + _LEAST_SPREAD))

    return Normalizer(kind, scaling(), scaling() if has_labels else None)
