"""--input-shapes and --batch-sizes: the fixed shapes that builds are specialised for."""

from collections.abc import Sequence
from typing import Any

from haizen.core.errors import SetupError
from haizen.core.predictor import Signature
from haizen.core.tensors import Shapes, TensorSpec
from haizen.tasks.compiling import TaskCompiler

_MAX_BUCKETS = 32


def make_buckets(
    given: Sequence[Shapes],
    batch_sizes: Sequence[int],
    graph: Signature,
    task_inputs: Sequence[TensorSpec],
    compiler: TaskCompiler[Any],
) -> tuple[Shapes, ...]:
    """Shapes for `task_inputs`. The user's shapes are those of the model's own graph."""
    bases = [compiler.bucket(shapes, graph, task_inputs) for shapes in given]
    fixed = [spec.shape for spec in task_inputs if spec.shape and None not in spec.shape[1:]]
    if not bases and len(fixed) == len(task_inputs):
        bases = [{spec.name: tuple(size or 1 for size in spec.shape or ()) for spec in task_inputs}]
    for size in batch_sizes:
        for spec in task_inputs:
            if spec.shape is not None and spec.shape[:1] not in ((None,), (size,)):
                raise SetupError(f"--batch-sizes {size} does not fit the graph's input {spec}")
    if bases and not given and not batch_sizes:
        first, usual = task_inputs[0], compiler.usual_batch_sizes
        batch_sizes = usual if all(first.accepts((size, *bases[0][first.name][1:])) for size in usual) else ()
    buckets: list[Shapes] = []
    for base in bases:
        resized = [{name: (size, *shape[1:]) for name, shape in base.items()} for size in batch_sizes]
        buckets += [shapes for shapes in resized or [base] if shapes not in buckets]
    if len(buckets) > _MAX_BUCKETS:
        raise SetupError(
            f"these shapes and batch sizes make {len(buckets)} buckets; the limit is {_MAX_BUCKETS}"
        )
    return tuple(buckets)
