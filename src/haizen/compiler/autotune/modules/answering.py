"""Answer a call from a build that is known to hold for it."""

import time
from typing import Any

import numpy as np
import torch

from haizen.compiler.autotune.modules.calls import Arguments, Structure
from haizen.compiler.autotune.modules.gradients import with_gradients
from haizen.compiler.autotune.modules.graph import Graph
from haizen.compiler.autotune.modules.original import Original, this_thread
from haizen.compiler.autotune.modules.places import laid_out
from haizen.compiler.autotune.modules.ranking import Uses
from haizen.compiler.autotune.rows import rows_of
from haizen.core.tensors import Tensors
from haizen.modalities.tensor.numpy_files import write_npz


def answer_from(
    graph: Graph,
    structure: Structure,
    original: Original,
    call: Arguments,
    feeds: Tensors,
    weights: list[Any],
    alone: bool,
) -> Any:
    """Answers from the graph, or from PyTorch if the graph fails.

    `weights` are the parameters whose gradients the handler could ask for.
    """
    try:
        found = _outputs(graph, feeds, alone)
        arrays = laid_out(found.values(), structure.places)
    except Exception:
        # For a bad input, such as an index out of range, the handler expects PyTorch's own error.
        return original.run(call.args, call.kwargs)
    tensors: Any = list(map(torch.from_numpy, arrays))
    if any(structure.needs_gradient):
        kept = call.copy()
        tensors = with_gradients(
            tensors, structure.needs_gradient, weights, lambda: original.for_gradients(kept)
        )
    if not this_thread.is_aside:
        _sample(graph, feeds, dict(zip(found, tensors, strict=True)))
    return structure.filled(tensors)


def _outputs(graph: Graph, feeds: Tensors, alone: bool) -> Tensors:
    int8 = None if this_thread.is_aside else graph.int8
    learnt = int8.build if int8 else None
    found = graph.run(learnt or graph.float32, feeds, alone)
    if not all(np.isfinite(each).all() for each in found.values()):
        raise FloatingPointError
    if not (int8 and learnt and int8.watch.is_due()):
        return found
    started = time.perf_counter()
    expected, specs = graph.run(graph.float32, feeds, alone), graph.signature.outputs
    verdicts = list(map(learnt.task.agrees, rows_of(found, specs), rows_of(expected, specs)))
    int8.record(learnt, verdicts, time.perf_counter() - started)
    return expected


def _sample(graph: Graph, feeds: Tensors, outputs: dict[str, Any]) -> None:
    if not (int8 := graph.int8) or not int8.wants_samples:
        return
    if int8.agree_on is None:
        graph.uses = graph.uses or Uses()
        int8.agree_on = graph.uses.follow(outputs)
    else:
        specs = graph.signature.inputs
        int8.offer(map(write_npz, rows_of({spec.name: feeds[spec.name] for spec in specs}, specs)), ".npz")
