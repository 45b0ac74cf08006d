"""Build a ResNet's ONNX graph straight from its safetensors, so that the base install needs no PyTorch."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper
from safetensors import SafetensorError
from safetensors.numpy import load_file

from haizen.artifacts.files import ModelFiles
from haizen.compiler.importers.base import Imported, without_a_task
from haizen.compiler.importers.hub_task import task_of
from haizen.core.errors import SetupError, one_line
from haizen.core.tensors import Array, Shapes, Tensors
from haizen.tasks.base import compiler_of
from haizen.tasks.compiling import Loaded
from haizen.tasks.config_files import is_timms, read_config

_BATCH_NORM_EPSILON = 1e-5


def import_resnet(files: ModelFiles, shapes: Sequence[Shapes]) -> Imported:
    config = read_config(files, "config.json")
    try:
        weights = load_file(files.path("model.safetensors"))
    except SafetensorError as error:
        raise SetupError(f"{files.source}: model.safetensors is corrupt: {one_line(error)}") from error
    task, reason = task_of(files, takes_images=True)
    compiler = compiler_of(task)
    if not compiler.exports_the_head:
        weights = {
            name: each for name, each in weights.items() if not name.startswith(("fc.", "classifier."))
        }
    try:
        graph = build_resnet(weights, config)
    except (KeyError, ValueError) as error:
        problem = f"{error} is missing" if isinstance(error, KeyError) else one_line(error)
        raise SetupError(f"{files.source}: the weights do not fit its config.json: {problem}") from error
    if reason:
        return without_a_task(Imported(graph), reason)
    return Imported(graph, task, library=compiler.library(task, files, Loaded(has_weights=True)))


def build_resnet(weights: Tensors, config: dict[str, Any]) -> onnx.ModelProto:
    if not is_timms(config):
        weights = {_timm_name(name): array for name, array in weights.items()}
    network = _Network(weights, stride_comes_first=config.get("downsample_in_bottleneck", False))
    channels = weights["conv1.0.weight" if network.has("conv1.0") else "conv1.weight"].shape[1]
    x = network.stem("pixel_values")
    blocks = filter(None, (re.fullmatch(r"layer(\d+)\.(\d+)\.conv1\.weight", name) for name in weights))
    for stage, block in sorted((int(found[1]), int(found[2])) for found in blocks):
        halves = block == 0 and (stage > 1 or config.get("downsample_in_first_stage", False))
        x = network.block(x, f"layer{stage}.{block}", stride=2 if halves else 1)
    output = "logits" if network.has("fc") else "pooler_output"
    count = network.head(x, output)
    if unused := [name for name in network.unused if not name.endswith("num_batches_tracked")]:
        raise ValueError(f"{min(unused)} belongs to no layer")
    graph = helper.make_graph(
        network.nodes,
        "resnet",
        [
            helper.make_tensor_value_info(
                "pixel_values", onnx.TensorProto.FLOAT, ["batch", channels, "h", "w"]
            )
        ],
        [helper.make_tensor_value_info(output, onnx.TensorProto.FLOAT, ["batch", count])],
        network.constants,
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def _timm_name(name: str) -> str:
    """Converts a weight's name from transformers' spelling to timm's."""
    name = name.removeprefix("resnet.").replace("classifier.1.", "fc.")
    name = name.replace("embedder.embedder.convolution", "conv1").replace(
        "embedder.embedder.normalization", "bn1"
    )
    name = name.replace("shortcut.convolution", "downsample.0").replace(
        "shortcut.normalization", "downsample.1"
    )
    name = re.sub(r"encoder\.stages\.(\d+)\.layers", lambda found: f"layer{int(found[1]) + 1}", name)
    name = re.sub(r"layer\.(\d+)\.convolution", lambda found: f"conv{int(found[1]) + 1}", name)
    return re.sub(r"layer\.(\d+)\.normalization", lambda found: f"bn{int(found[1]) + 1}", name)


class _Network:
    """Appends ONNX nodes, using up the weights as it goes."""

    def __init__(self, weights: Tensors, stride_comes_first: bool) -> None:
        self.unused = dict(weights)
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self._stride_comes_first = stride_comes_first
        self._channels: dict[str, int] = {}

    def has(self, layer: str) -> bool:
        return f"{layer}.weight" in self.unused

    def stem(self, x: str) -> str:
        deep = (("conv1.0", "conv1.1"), ("conv1.3", "conv1.4"), ("conv1.6", "bn1"))
        for position, (conv, norm) in enumerate(deep if self.has("conv1.0") else (("conv1", "bn1"),)):
            x = self._node("Relu", self._conv(x, conv, norm, stride=1 if position else 2))
        return self._node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1])

    def block(self, x: str, name: str, stride: int) -> str:
        depth = 3 if self.has(f"{name}.conv3") else 2
        strided = 2 if depth == 3 and not self._stride_comes_first else 1
        y = x
        for n in range(1, depth + 1):
            y = self._conv(y, f"{name}.conv{n}", f"{name}.bn{n}", stride if n == strided else 1)
            y = self._node("Relu", y) if n < depth else y
        if self.has(f"{name}.se.fc1"):
            squeezed = self._node("Relu", self._conv(self._node("GlobalAveragePool", y), f"{name}.se.fc1"))
            y = self._node("Mul", y, self._node("Sigmoid", self._conv(squeezed, f"{name}.se.fc2")))
        return self._node("Relu", self._node("Add", y, self._shortcut(x, f"{name}.downsample", stride)))

    def _shortcut(self, x: str, name: str, stride: int) -> str:
        if self.has(f"{name}.0"):
            return self._conv(x, f"{name}.0", f"{name}.1", stride)
        if not self.has(f"{name}.1"):
            return x
        if stride > 1:
            x = self._node("AveragePool", x, kernel_shape=[2, 2], strides=[2, 2], ceil_mode=1)
        return self._conv(x, f"{name}.1", f"{name}.2")

    def head(self, x: str, output: str) -> int:
        """Ends the graph in that output, and returns its length."""
        x = self._node("Flatten", self._node("GlobalAveragePool", x))
        count = self._channels[x]
        if self.has("fc"):
            count = len(self.unused["fc.weight"])
            weight, bias = (self._constant(name, self._take(name)) for name in ("fc.weight", "fc.bias"))
            self._node("Gemm", x, weight, bias, transB=1)
        self.nodes[-1].output[0] = output
        return count

    def _conv(self, x: str, name: str, norm: str | None = None, stride: int = 1) -> str:
        weight = self._take(f"{name}.weight")
        if norm:
            variance = self._take(f"{norm}.running_var")
            scale = self._take(f"{norm}.weight") / np.sqrt(variance + _BATCH_NORM_EPSILON)
            bias = self._take(f"{norm}.bias") - self._take(f"{norm}.running_mean") * scale
            weight = weight * scale[:, None, None, None]
        else:
            bias = self._take(f"{name}.bias")
        channels_out, channels_in_group, size, _ = weight.shape
        y = self._node(
            "Conv",
            x,
            self._constant(f"{name}.weight", weight),
            self._constant(f"{name}.bias", bias),
            kernel_shape=[size, size],
            strides=[stride, stride],
            pads=[size // 2] * 4,
            group=self._channels.get(x, channels_in_group) // channels_in_group,
        )
        self._channels[y] = channels_out
        return y

    def _node(self, operator: str, *inputs: str, **attributes: Any) -> str:
        name = f"{operator}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, inputs, [name], name, **attributes))
        if inputs[0] in self._channels:
            self._channels[name] = self._channels[inputs[0]]
        return name

    def _take(self, name: str) -> Array:
        return self.unused.pop(name).astype(np.float64)

    def _constant(self, name: str, values: Array) -> str:
        self.constants.append(numpy_helper.from_array(values.astype(np.float32), name))
        return name
