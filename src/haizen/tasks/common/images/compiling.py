"""What the compiler needs of any task on pictures."""

import io
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper
from PIL import Image

from haizen.core.predictor import Signature
from haizen.core.tensors import Array, Shapes, Tensors
from haizen.tasks.common.images.config import PIXELS_INPUT
from haizen.tasks.compiling import SavedGraph

# These shapes are for a format that records none. They differ, so that the export leaves height and width
# dynamic.
EXAMPLE_SHAPES: list[Shapes] = [{"image": (1, 3, 256, 256)}, {"image": (1, 3, 128, 384)}]


class Normalisation(NamedTuple):
    """How uint8 pixels of [N, H, W, 3] become a graph's input: (pixel - mean) / std."""

    mean: tuple[float, float, float]  # In the order of `channels`.
    std: tuple[float, float, float]
    channels: str
    planes: bool = True  # True for [N, 3, H, W], and False for [N, H, W, 3].

    def applied(self, pixels: Array, graph: Signature) -> Tensors:
        values = ((pixels[..., ::-1] if self.channels == "bgr" else pixels) - np.array(self.mean)) / self.std
        spec = graph.inputs[0]
        return {
            spec.name: np.ascontiguousarray(
                values.transpose(0, 3, 1, 2) if self.planes else values, spec.dtype
            )
        }

    def fold_into(self, saved: SavedGraph, shape: Sequence[int | str]) -> None:
        """Makes the graph take uint8 pixels of that shape, as decoders give them."""
        graph, original, planes = saved.model.graph, saved.signature.inputs[0], self.planes
        graph.input[0].CopyFrom(helper.make_tensor_value_info(PIXELS_INPUT, onnx.TensorProto.UINT8, shape))
        prelude: list[onnx.NodeProto] = []

        def then(
            operator: str, result: str, operand: tuple[str, Array] | None = None, **attributes: Any
        ) -> None:
            inputs = [prelude[-1].output[0] if prelude else PIXELS_INPUT]
            if operand:
                graph.initializer.append(numpy_helper.from_array(operand[1], operand[0]))
                inputs.append(operand[0])
            prelude.append(helper.make_node(operator, inputs, [result], **attributes))

        if original.dtype != "uint8":
            then("Cast", "haizen_float", to=onnx.TensorProto.FLOAT)
        if planes:
            then("Transpose", "haizen_planes", perm=[0, 3, 1, 2])
        if self.channels == "bgr":
            then("Gather", "haizen_bgr", ("haizen_order", np.array([2, 1, 0])), axis=1 if planes else 3)
        if original.dtype == "uint8":
            then("Identity", original.name)
        else:
            mean, scale = (
                values.astype(np.float32).reshape((1, 3, 1, 1) if planes else (1, 1, 1, 3))
                for values in (np.array(self.mean), 1 / np.array(self.std))
            )
            then("Sub", "haizen_centred", ("haizen_mean", mean))
            then("Mul", original.name, ("haizen_scale", scale))
        for position, node in enumerate(prelude):
            graph.node.insert(position, node)


def made_up_photo(random: np.random.Generator, size: tuple[int, int] = (320, 240)) -> bytes:
    stream = io.BytesIO()
    Image.fromarray(random.integers(0, 256, (8, 8, 3), np.uint8)).resize(size).save(stream, "JPEG")
    return stream.getvalue()


def photos_of_several_sizes() -> list[bytes]:
    """Returns synthetic photos of several sizes, so that an export that has fixed the size is noticed."""
    random = np.random.default_rng(0)
    return [made_up_photo(random, size) for size in ((256, 256), (256, 256), (200, 120), (97, 161))]
