"""--input-shapes and --batch-sizes: the fixed shapes that builds are specialised for."""

import ast
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from haizen.core.errors import BadInput, SetupError
from haizen.core.predictor import Signature
from haizen.core.tensors import Shapes, TensorSpec
from haizen.serialization.text import decode_text, parse_json
from haizen.tasks.compiling import TaskCompiler

_MAX_BUCKETS = 32
_EXPECTED = (
    'expected {"input": [1, 3, 224, 224]}, a list of those, or [{"name": "input", "shape": [1, 3, 224, 224]}]'
)


def read_input_shapes(given: str | None, origin: str = "") -> list[Shapes]:
    """`given` is a file's path, or the JSON itself."""
    if given is None:
        return []
    inline = given.lstrip().startswith(("{", "["))
    where = origin or ("--input-shapes" if inline else f"--input-shapes {given}")
    try:
        value = _parse(given.encode() if inline else Path(given).expanduser().read_bytes())
    except OSError as error:
        raise SetupError(f"{where}: {error.strerror}") from error
    except BadInput as error:
        raise SetupError(f"{where}: {error}") from error
    if isinstance(value, list) and value and all(isinstance(each, list) for each in value):
        value = {f"input{position}": shape for position, shape in enumerate(value)}  # Neo's form for PyTorch.
    entries = value if isinstance(value, list) else [value]
    if not entries or not all(isinstance(entry, dict) and entry for entry in entries):
        raise SetupError(f"{where}: {_EXPECTED}")
    if all(isinstance(entry.get("name"), str) and "shape" in entry for entry in entries):
        named = {entry["name"]: entry["shape"] for entry in entries}
        # One input listed several times is several buckets; several inputs are one.
        entries = [named] if len(named) == len(entries) else [{e["name"]: e["shape"]} for e in entries]
    for entry in entries:
        for name, shape in entry.items():
            if not isinstance(shape, list | tuple) or not all(
                type(size) is int and size > 0 for size in shape
            ):
                raise SetupError(f"{where}: {name!r} is {shape!r}, not a list of whole numbers from 1")
        if {name: len(shape) for name, shape in entry.items()} != {n: len(s) for n, s in entries[0].items()}:
            raise SetupError(f"{where}: every entry must name the same inputs, each with the same rank")
    return [{name: tuple(shape) for name, shape in entry.items()} for entry in entries]


def _parse(data: bytes) -> Any:
    try:
        return parse_json(data)
    except BadInput as error:
        try:
            return ast.literal_eval(decode_text(data).strip())  # Such files often have single quotes.
        except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            raise error from None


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
