"""PyTorch modules to ONNX, and PyTorch's own answers to check the export against."""

from collections.abc import Callable, Sequence
from typing import Any

import onnx
import torch

from haizen.core.errors import SetupError, one_line
from haizen.core.tensors import Tensors

_OPSET = 18


def export(source: str, model: Any, examples: tuple[Any, ...] = (), **options: Any) -> onnx.ModelProto:
    try:
        program = torch.onnx.export(
            model, examples, dynamo=True, opset_version=_OPSET, verbose=False, **options
        )
    except Exception as error:
        raise export_error(source, error) from error
    graph: onnx.ModelProto = program.model_proto
    for node in graph.graph.node:
        node.ClearField("metadata_props")  # Stack traces, with this machine's paths.
    return graph


def export_error(source: str, error: BaseException) -> SetupError:
    while error.__cause__:
        error = error.__cause__
    return SetupError(f"{source} cannot be exported to ONNX: {one_line(error)}")


def answers_of(model: Callable[..., Any]) -> Callable[[Tensors], Sequence[Any]]:
    """`model` gets the feeds in the order of the graph's inputs. Its outputs come back as a flat list."""

    def run(feeds: Tensors) -> list[Any]:
        with torch.no_grad():
            outputs = model(*(torch.from_numpy(array.copy()) for array in feeds.values()))
        leaves = torch.utils._pytree.tree_leaves(outputs)
        return [torch.as_tensor(leaf).numpy() for leaf in leaves if leaf is not None]

    return run
