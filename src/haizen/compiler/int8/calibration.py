"""Run a graph on samples, and keep some of the tokens that each dense layer reads."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper

from haizen.compiler.int8.layers import Layer
from haizen.core.tensors import Array, Tensors
from haizen.runtime.engines.onnxruntime import unoptimised_session

# No range is fixed from the samples, so few are needed, and an input unlike them is not clipped.
_SAMPLES, _TOKENS_OF_EACH = 16, 48
_ROWS_OF_EACH = 4  # Every layer's input is held at once, which a long list of passages would make large.
_READING_THE_WEIGHTS = 12  # It takes about as long as multiplying this many tokens by them.


class Observed(NamedTuple):
    tokens: Array  # Typical rows of the layer's input, all finite.
    work: float  # The layer's cost for a mean sample, in multiplications.


def observe(
    model: onnx.ModelProto, folder: Path, layers: Sequence[Layer], samples: Sequence[Tensors], splits: bool
) -> list[Observed]:
    """Returns what was seen of each layer. The graph's weights must be in `folder`.

    `splits` says that each row of a sample is a whole input for the graph.
    """
    tapped = onnx.ModelProto()
    tapped.CopyFrom(model)
    del tapped.graph.output[:]
    for layer in layers:
        tapped.graph.node.append(helper.make_node("Identity", [layer.input], [f"{layer.input}/seen"]))
        tapped.graph.output.add(name=f"{layer.input}/seen")
    session, random = unoptimised_session(tapped.SerializeToString(), folder), np.random.default_rng(0)
    samples, counts = samples[:_SAMPLES], np.zeros(len(layers))
    kept: list[list[Array]] = [[] for _ in layers]
    for feeds in samples:
        rows = len(next(iter(feeds.values()))) if splits else 1
        some = {name: array[:_ROWS_OF_EACH] for name, array in feeds.items()} if splits else feeds
        for number, values in enumerate(session.run(some).values()):
            tokens = values.reshape(-1, layers[number].width)
            counts[number] += len(tokens) * max(rows / _ROWS_OF_EACH, 1)
            tokens = tokens[random.permutation(len(tokens))[:_TOKENS_OF_EACH]]
            kept[number].append(tokens[np.isfinite(tokens).all(axis=1)])
    work = (counts / len(samples) + _READING_THE_WEIGHTS) * [layer.size for layer in layers]
    return [Observed(np.concatenate(kept.pop(0)), float(each)) for each in work]
