"""The graphs of ViT and DINOv2, with their heads."""

import math

import numpy as np
import onnx

from haizen.compiler.importers.encoders.architecture import NO_HEAD, Architecture
from haizen.compiler.importers.encoders.builder import Builder, Output
from haizen.compiler.importers.encoders.checkpoint import Checkpoint
from haizen.core.tensors import Array

_PROJECTIONS = ("query", "key", "value")


def image_graph(
    architecture: Architecture, weights: Checkpoint, size: tuple[int, int], outputs: int | None = None
) -> onnx.ModelProto:
    """Returns the graph for pictures of one height and width, with transformers' names.

    `outputs` is how many outputs to keep. Raises ValueError if the model cannot take that size.
    """
    settings, is_vit = architecture.settings, architecture.family.layout == "vit"
    builder = Builder(weights, settings)
    width, labels = builder.width, settings.num_labels
    x, tokens = _embeddings(builder, architecture, size)
    has_a_head, first = architecture.head != NO_HEAD, builder.integers([0])
    for number in range(settings.num_hidden_layers):
        # ViT's classifier reads only the class token, so the last layer computes no other.
        only = first if is_vit and has_a_head and number == settings.num_hidden_layers - 1 else None
        x = _layer(builder, x, f"encoder.layer.{number}", is_vit, only)
    x = builder.norm(x, "layernorm")
    if has_a_head:
        features = builder.as_rows(x) if is_vit else _class_and_mean(builder, x, first, tokens)
        logits = builder.linear(features, "classifier", (width if is_vit else 2 * width, labels))
        return builder.finish({"logits": Output(logits, ("batch", labels))})
    found = {"last_hidden_state": Output(x, ("batch", tokens, width))}
    if outputs != 1 and (not is_vit or "pooler.dense.weight" in weights):
        pooled, pooled_width = builder.as_rows(builder.pick(x, first)), settings.pooler_output_size or width
        if is_vit:
            pooled = builder.linear(pooled, "pooler.dense", (width, pooled_width))
            pooled = builder.activation(pooled, settings.pooler_act)
        found["pooler_output"] = Output(pooled, ("batch", pooled_width))
    return builder.finish(found)


def _embeddings(builder: Builder, architecture: Architecture, size: tuple[int, int]) -> tuple[str, int]:
    """Returns the class token, any register tokens and the patches, and how many tokens that makes."""
    settings, width, node = builder.settings, builder.width, builder.node
    patch, channels = settings.patch_size, settings.num_channels
    stored = builder.weights.read(
        "embeddings.position_embeddings", 1, math.prod(_grid(settings.image_size, patch)) + 1, width
    )[0]
    leading = builder.weights.read("embeddings.cls_token", 1, 1, width)[0] + stored[0]
    if registers := settings.num_register_tokens:
        leading = np.vstack(
            [leading, builder.weights.read("embeddings.register_tokens", 1, registers, width)[0]]
        )
    added = np.vstack([leading, _patch_positions(architecture, stored[1:], size)])

    name = "embeddings.patch_embeddings.projection"
    x = node(
        "Conv",
        builder.input("pixel_values", onnx.TensorProto.FLOAT, ("batch", channels, *size)),
        builder.weight(f"{name}.weight", width, channels, *patch),
        builder.weight(f"{name}.bias", width),
        kernel_shape=patch,
        strides=patch,
    )
    x = node("Reshape", x, builder.integers([0, width, len(added) - len(leading)]))
    # Zeros stand in for the leading tokens, whose values are then added together with the positions.
    x = node("Pad", node("Transpose", x, perm=[0, 2, 1]), builder.integers([0, len(leading), 0, 0, 0, 0]))
    return node("Add", x, builder.constant(added[None], "embeddings.position_embeddings")), len(added)


def _grid(size: tuple[int, int], patch: tuple[int, int]) -> tuple[int, int]:
    return size[0] // patch[0], size[1] // patch[1]


def _patch_positions(architecture: Architecture, stored: Array, size: tuple[int, int]) -> Array:
    """Returns the patches' position embeddings. DINOv2 resizes its own to the picture, and ViT does not."""
    settings = architecture.settings
    own_size, (rows, columns) = settings.image_size, _grid(size, settings.patch_size)
    if architecture.family.layout == "vit":
        if size != own_size:
            raise ValueError(f"its `image_size` is {own_size[0]} x {own_size[1]}")
        return stored
    if rows * columns == len(stored) and size[0] == size[1]:
        return stored
    side = math.isqrt(len(stored))
    if side * side != len(stored) or not rows * columns:
        raise ValueError(f"its {len(stored)} positions cannot be resized to {rows} x {columns} patches")
    antialias = "num_register_tokens" in architecture.family.keys
    down, across = _bicubic(side, rows, antialias), _bicubic(side, columns, antialias)
    resized = across @ (down @ stored.reshape(side, -1)).reshape(rows, side, -1)
    return np.asarray(resized, np.float32).reshape(rows * columns, -1)


def _bicubic(before: int, after: int, antialias: bool) -> Array:
    """Returns the [after, before] matrix by which PyTorch's bicubic `interpolate` resizes one axis.

    With antialiasing it uses Pillow's kernel, widened to the scale and cut off at the edges. Without, it uses
    OpenCV's kernel and repeats the edges.
    """
    scale = before / after
    centres = (np.arange(after) + 0.5) * scale - 0.5
    taps = np.arange(before) if antialias else np.arange(-2, before + 2)
    a, stretch = (-0.5, max(scale, 1)) if antialias else (-0.75, 1)
    x = np.abs(taps - centres[:, None]) / stretch
    near, far = ((a + 2) * x - (a + 3)) * x * x + 1, a * (((x - 5) * x + 8) * x - 4)
    kernel = np.select([x < 1, x < 2], [near, far])
    matrix = kernel @ np.eye(before)[taps.clip(0, before - 1)]
    return np.asarray(matrix / matrix.sum(axis=1, keepdims=True))


def _layer(builder: Builder, x: str, name: str, is_vit: bool, only: str | None) -> str:
    """With `only`, a list of places, the layer computes and returns only those tokens."""
    settings = builder.settings
    norms = ("layernorm_before", "layernorm_after") if is_vit else ("norm1", "norm2")
    scales = [
        1 if is_vit else builder.weights.read(f"{name}.layer_scale{n}.lambda1", builder.width) for n in (1, 2)
    ]
    asking = normed = builder.norm(x, f"{name}.{norms[0]}")
    if only:
        x, asking = builder.pick(x, only), builder.pick(normed, only)
    projections = [f"{name}.attention.attention.{each}" for each in _PROJECTIONS]
    gathered = builder.attention(asking, normed, projections, None)
    x = builder.node("Add", builder.linear(gathered, f"{name}.attention.output.dense", scale=scales[0]), x)
    normed, inner = builder.norm(x, f"{name}.{norms[1]}"), int(builder.width * settings.mlp_ratio)
    if is_vit:
        up, down = f"{name}.intermediate.dense", f"{name}.output.dense"
        fed = builder.feed_forward(normed, up, down, settings.intermediate_size)
    elif settings.use_swiglu_ffn:
        inner = (int(inner * 2 / 3) + 7) // 8 * 8
        gated = _swiglu(builder, normed, f"{name}.mlp", inner)
        fed = builder.linear(gated, f"{name}.mlp.weights_out", (inner, builder.width), scales[1])
    else:
        fed = builder.feed_forward(normed, f"{name}.mlp.fc1", f"{name}.mlp.fc2", inner, scales[1])
    return builder.node("Add", fed, x)


def _swiglu(builder: Builder, x: str, name: str, inner: int) -> str:
    halves = (f"{name}.gate_proj", f"{name}.up_proj")
    if f"{halves[0]}.weight" in builder.weights:
        gate, value = (builder.linear(x, half, (builder.width, inner)) for half in halves)
    else:
        matrices = np.split(builder.weights.read(f"{name}.weights_in.weight", 2 * inner, builder.width), 2)
        biases = np.split(builder.weights.read(f"{name}.weights_in.bias", 2 * inner), 2)
        gate, value = (builder.affine(x, half, matrices[n].T, biases[n]) for n, half in enumerate(halves))
    return builder.node("Mul", builder.activation(gate, "silu"), value)


def _class_and_mean(builder: Builder, x: str, first: str, tokens: int) -> str:
    """Returns what DINOv2's classifier reads: the class token, and then the mean of the patches."""
    start, axis = builder.integers([1 + builder.settings.num_register_tokens]), builder.integers([1])
    patches = builder.node("Slice", x, start, builder.integers([tokens]), axis)
    mean = builder.node("ReduceMean", patches, axis, keepdims=0)
    return builder.node("Concat", builder.as_rows(builder.pick(x, first)), mean, axis=1)
