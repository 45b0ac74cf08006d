"""Answer a call from a build that is known to hold for it."""

import time
from collections.abc import Iterator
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
from haizen.runtime.bundles.checked import CheckedBuild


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
    learnt = graph.int8.build if graph.int8 and not this_thread.is_aside else None
    try:
        found = _outputs(graph, learnt, feeds, alone)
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
    if not (learnt or this_thread.is_aside):
        _sample(graph, feeds, found, dict(zip(found, tensors, strict=True)))
    return structure.filled(tensors)


def _outputs(graph: Graph, learnt: CheckedBuild | None, feeds: Tensors, alone: bool) -> Tensors:
    int8 = graph.int8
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


def _sample(graph: Graph, feeds: Tensors, found: Tensors, outputs: dict[str, Any]) -> None:
    if not (int8 := graph.int8) or not int8.wants_samples:
        return
    if int8.agree_on is None:
        graph.uses = graph.uses or Uses()
        int8.agree_on = graph.uses.follow(outputs)
    else:
        int8.offer(_files_of(graph, feeds, found), ".npz")


def _files_of(graph: Graph, feeds: Tensors, found: Tensors) -> Iterator[tuple[bytes, bytes | None]]:
    """Yields each row of a call, with its answer if the row would get that answer alone too."""
    specs = graph.signature.inputs
    rows = rows_of({spec.name: feeds[spec.name] for spec in specs}, specs)
    answers = [found] if len(rows) == 1 else rows_of(found, graph.signature.outputs)
    are_its_own = len(answers) == len(rows) and (len(rows) == 1 or graph.rows_are_independent)
    for number, row in enumerate(rows):
        yield write_npz(row), write_npz(answers[number]) if are_its_own else None
