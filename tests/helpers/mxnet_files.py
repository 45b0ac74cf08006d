"""Write MXNet's files as MXNet does, without it."""

import json
import re
import struct

import numpy as np

_MARKS = {
    1: struct.pack("<I", 0xF993FAC8),
    2: struct.pack("<Ii", 0xF993FAC9, 0),
    3: struct.pack("<Ii", 0xF993FACA, 0),
}


def params(arrays, layout=2):
    """Layout 0 is the oldest, which has no mark."""
    parts = [struct.pack("<3Q", 0x112, 0, len(arrays))]
    for array in arrays.values():
        shape = struct.pack(f"<I{array.ndim}{'q' if layout else 'I'}", array.ndim, *array.shape)
        parts += [_MARKS.get(layout, b""), shape, struct.pack("<3i", 1, 0, 0), array.astype("<f4").tobytes()]
    parts.append(struct.pack("<Q", len(arrays)))
    for name in arrays:
        stored = ("aux:" if "moving" in name else "arg:") + name
        parts += [struct.pack("<Q", len(stored)), stored.encode()]
    return b"".join(parts)


class Symbol:
    def __init__(self):
        self.nodes, self.weights = [], {}
        self.data = self.variable("data")

    def variable(self, name, values=None):
        self.nodes.append({"op": "null", "name": name, "inputs": []})
        if values is not None:
            self.weights[name] = np.asarray(values)
        return len(self.nodes) - 1

    def layer(self, op, *inputs, weights=None, **attrs):
        name = f"{op.lower()}{len(self.nodes)}"
        inputs += tuple(self.variable(f"{name}_{key}", values) for key, values in (weights or {}).items())
        attrs = {key: str(value) for key, value in attrs.items()}
        self.nodes.append({"op": op, "name": name, "attrs": attrs, "inputs": [[n, 0, 0] for n in inputs]})
        return len(self.nodes) - 1

    def files(self, layout=2):
        symbol = json.dumps({"nodes": self.nodes, "heads": [[len(self.nodes) - 1, 0, 0]]})
        return {"resnet-symbol.json": symbol, "resnet-0000.params": params(self.weights, layout)}


def resnet(weights):
    """From timm's names for the weights, to a network that ends in probabilities."""
    net = Symbol()

    def convolution(x, conv, norm, stride=1):
        kernel = weights[f"{conv}.weight"]
        sizes = {"kernel": kernel.shape[2:], "stride": (stride, stride), "pad": (kernel.shape[2] // 2,) * 2}
        x = net.layer(
            "Convolution", x, weights={"weight": kernel}, no_bias=True, num_filter=len(kernel), **sizes
        )
        names = {
            "gamma": "weight",
            "beta": "bias",
            "moving_mean": "running_mean",
            "moving_var": "running_var",
        }
        statistics = {ours: weights[f"{norm}.{theirs}"] for ours, theirs in names.items()}
        return net.layer("BatchNorm", x, weights=statistics, eps=1e-5, fix_gamma=False)

    def relu(x):
        return net.layer("Activation", x, act_type="relu")

    x = relu(convolution(net.data, "conv1", "bn1", 2))
    x = net.layer("Pooling", x, kernel=(3, 3), stride=(2, 2), pad=(1, 1), pool_type="max")
    for block in sorted({found[0] for name in weights if (found := re.match(r"layer\d\.\d", name))}):
        stride = 2 if block.endswith(".0") and block != "layer1.0" else 1
        y, depth = x, 3 if f"{block}.conv3.weight" in weights else 2
        for n in range(1, depth + 1):
            y = convolution(y, f"{block}.conv{n}", f"{block}.bn{n}", stride if n == depth - 1 else 1)
            y = relu(y) if n < depth else y
        if f"{block}.downsample.0.weight" in weights:
            x = convolution(x, f"{block}.downsample.0", f"{block}.downsample.1", stride)
        x = relu(net.layer("elemwise_add", x, y))
    x = net.layer("Flatten", net.layer("Pooling", x, global_pool=True, kernel=(7, 7), pool_type="avg"))
    last = {"weight": weights["fc.weight"], "bias": weights["fc.bias"]}
    x = net.layer("FullyConnected", x, weights=last, num_hidden=len(last["bias"]))
    net.layer("SoftmaxOutput", x, net.variable("softmax_label"))
    return net
