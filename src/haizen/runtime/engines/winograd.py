"""3x3 convolutions with a quarter of the multiplications, as Winograd's F(4x4, 3x3), for OpenVINO.

Each 4x4 tile of the output comes from a 6x6 tile of the input. That tile and the kernel are evaluated at 36
points, multiplied there, and interpolated back. The products are one grouped 1x1 convolution, and the two
transforms are small matrix products, so all of it runs on kernels that the engine already has.
"""

import hashlib
import math
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from haizen.core.tensors import Array, Shapes, Tensors

_OUT, _IN = 4, 6
# The sixth point is infinity. These cause less rounding error than the usual 2 and -2.
_POINTS = (0, 1, -1, 2, -0.5)
# With fewer channels, the transforms cost as much as they save. With fewer tiles, reading the larger weights
# does.
_MIN_CHANNELS, _MIN_TILES = 64, 16
_MIN_SHARE_OF_THE_WORK = 0.2
_LARGEST_INPUT = 512  # Above any pixel, and below the usual marks of missing data, such as -999.

# Transformed kernels are four times the size of the originals, so the sessions of a model share them.
_kernels: "weakref.WeakValueDictionary[tuple[bytes, tuple[int, ...]], Array]" = weakref.WeakValueDictionary()


def _pays(kernel: Sequence[int], output: Sequence[int], steps: Sequence[int]) -> bool:
    """Whether rewriting a convolution makes it faster. `steps` are its strides, dilations and groups."""
    tiles = math.prod(math.ceil(side / _OUT) for side in output[2:])
    is_plain = list(kernel[2:]) == [3, 3] and set(steps) <= {1}
    return is_plain and min(kernel[:2]) >= _MIN_CHANNELS and tiles >= _MIN_TILES


def suits(graph: Path, shapes: Shapes) -> bool:
    """Whether enough of an ONNX graph's convolutions would be rewritten. It loads no engine or weights."""
    import onnx

    model = onnx.load(graph, load_external_data=False)
    floats = [each for each in model.graph.initializer if each.data_type == onnx.TensorProto.FLOAT]
    kernels = {each.name: list(each.dims) for each in floats}
    layers = [node for node in model.graph.node if node.op_type == "Conv" and node.input[1] in kernels]
    if not layers:
        return False
    for value in model.graph.input:
        for axis, size in zip(value.type.tensor_type.shape.dim, shapes.get(value.name, ()), strict=False):
            axis.dim_value = size
    try:
        inferred = onnx.shape_inference.infer_shapes(model, data_prop=True).graph
    except Exception:  # Shape inference rejects some graphs that engines can run.
        return False
    sizes = {
        value.name: [axis.dim_value for axis in value.type.tensor_type.shape.dim]
        for value in (*inferred.value_info, *inferred.output)
    }
    work = {True: 0, False: 0}
    for node in layers:
        kernel, output = kernels[node.input[1]], sizes.get(node.output[0], [])
        given = [each for each in node.attribute if each.name in ("strides", "dilations", "group")]
        steps = [step for each in given for step in each.ints or [each.i]]
        work[_pays(kernel, output, steps)] += math.prod(kernel) * math.prod(output[2:])
    return work[True] > _MIN_SHARE_OF_THE_WORK * sum(work.values())


def may_take(feeds: Tensors) -> bool:
    """Whether the inputs are small enough for the rewritten convolutions to be accurate.

    Every output of a tile has the rounding error of the tile's largest value, which would swamp ordinary
    values near it.
    """
    arrays = [
        array for array in feeds.values() if array.size and array.itemsize > 1 and array.dtype.kind in "fiu"
    ]
    return all(array.min() >= -_LARGEST_INPUT and array.max() <= _LARGEST_INPUT for array in arrays)


def rewrite(model: Any) -> list[Array]:
    """Rewrites the suitable fixed-shape convolutions of an OpenVINO model in place.

    Returns the new weights, which the caller must keep alive for as long as the compiled model.
    """
    kernels = []
    for layer in model.get_ordered_ops():
        if layer.get_type_name() != "Convolution" or layer.get_input_partial_shape(0).is_dynamic:
            continue
        weights, steps = layer.input_value(1).get_node(), (*layer.get_strides(), *layer.get_dilations())
        is_float32 = weights.get_type_name() == "Constant" and weights.get_element_type().to_string() == "f32"
        if is_float32 and _pays(weights.data.shape, list(layer.shape), steps):
            kernels.append(_transformed(weights.data))
            layer.output(0).replace(_in_tiles(layer, kernels[-1]).output(0))
    return kernels


def _evaluation(coefficients: int) -> Array:
    """Returns the matrix that evaluates a polynomial at each point.

    The value at infinity is the polynomial's last coefficient.
    """
    return np.vstack([np.vander(_POINTS, coefficients, increasing=True), np.eye(coefficients)[-1]])


def _in_two_dimensions(transform: Array) -> Array:
    return np.kron(transform, transform)


def _transformed(weights: Array) -> Array:
    key = hashlib.sha256(weights.tobytes()).digest(), weights.shape
    if (kernel := _kernels.get(key)) is None:
        kernel = np.empty((_IN * _IN, *weights.shape[:2], 1, 1), np.float32)
        taps = weights.reshape(-1, 9).astype(np.float64)
        for point, row in zip(kernel, _in_two_dimensions(_evaluation(3)), strict=True):
            point[...] = (taps @ row).reshape(point.shape)
        _kernels[key] = kernel
    return kernel


def _in_tiles(layer: Any, kernel: Array) -> Any:
    """Builds the operations that replace one convolution.

    They keep channels last, as the engine stores them, so the transposes move no data.
    """
    from openvino import op
    from openvino import opset13 as ops

    source = layer.input_value(0)
    (batch, channels, height, width), (_, filters, out_height, out_width) = source.shape, layer.shape
    rows, columns = math.ceil(out_height / _OUT), math.ceil(out_width / _OUT)
    tiles, pixels, (top, left) = batch * rows * columns, batch * height * width, layer.get_pads_begin()

    image, row, column, down, across = np.ogrid[:batch, :rows, :columns, :_IN, :_IN]
    y, x = row * _OUT + down - top, column * _OUT + across - left
    is_inside = (y >= 0) & (y < height) & (x >= 0) & (x < width)
    # Positions in the padding read one extra pixel of zeros.
    into_tiles = np.where(is_inside, (image * height + y) * width + x, pixels)
    image, y, x = np.ogrid[:batch, :out_height, :out_width]
    out_of_tiles = (((image * rows + y // _OUT) * columns + x // _OUT) * _OUT + y % _OUT) * _OUT + x % _OUT

    def shaped(value: Any, *shape: int) -> Any:
        return ops.reshape(value, shape, special_zero=False)

    def picked(value: Any, places: Array, *shape: int) -> Any:
        return shaped(ops.gather(value, places.ravel().astype(np.int32), 0), *shape)

    def times(transform: Array, value: Any) -> Any:
        return ops.matmul(_in_two_dimensions(transform).astype(np.float32, order="C"), value, False, False)

    channels_last, channels_first = np.array([0, 2, 3, 1]), np.array([0, 3, 1, 2])
    value = shaped(ops.transpose(source, channels_last), pixels, channels)
    value = ops.concat([value, ops.constant(np.zeros((1, channels), np.float32))], 0)
    value = times(np.linalg.inv(_evaluation(_IN)).T, picked(value, into_tiles, tiles, _IN * _IN, channels))
    value = ops.transpose(shaped(value, batch, rows, columns, -1), channels_first)
    value = ops.group_convolution(value, op.Constant(kernel, True), [1, 1], [0, 0], [0, 0], [1, 1])
    value = times(_evaluation(_OUT).T, shaped(ops.transpose(value, channels_last), tiles, -1, filters))
    value = picked(shaped(value, -1, filters), out_of_tiles, batch, out_height, out_width, filters)
    return ops.transpose(value, channels_first)
