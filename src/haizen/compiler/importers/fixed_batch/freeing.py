"""Free the batch axis of a graph that was exported with a fixed one.

The freed graph is the same function at the original size by construction (see `constants.py`). If
`compiler.independence` then shows that its rows stay apart, each row has the answer that the original gives
it among any other rows. So no filler rows are needed, and a lone instance costs one row.
"""

import contextlib
import functools
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, inliner

from haizen.compiler.checking.probes import tensor_probes
from haizen.compiler.importers.fixed_batch.constants import follow_the_batch
from haizen.compiler.independence.onnx_graph import OnnxGraph
from haizen.compiler.independence.rules import MayMixRows, check_rows_stay_apart
from haizen.core.tensors import Tensors, TensorSpec
from haizen.runtime.engines.onnxruntime import unoptimised_session
from haizen.tasks.comparator import difference

_BATCH = "haizen_batch"


class StaysFixed(Exception):
    """Raised for a graph whose fixed batch size cannot be freed. The message is a clause that says why."""


def with_a_free_batch(model: onnx.ModelProto) -> tuple[onnx.ModelProto, tuple[str, ...]]:
    """Returns a graph for any number of rows, and a note if it is a new one. `model` is not changed."""
    weights = {tensor.name for tensor in model.graph.initializer}
    inputs = [each for each in model.graph.input if each.name not in weights]
    shapes = [[axis.dim_value for axis in each.type.tensor_type.shape.dim] for each in inputs]
    sizes = {shape[0] if shape else 0 for shape in shapes}
    # A fixed batch of 1 already runs any number of instances, one at a time. A vector alone is no batch.
    if len(sizes) != 1 or (size := sizes.pop()) < 2 or max(map(len, shapes)) < 2:
        return model, ()
    with tempfile.TemporaryDirectory() as folder:
        try:
            freed = _freed(model, inputs, size, Path(folder))
        except Exception as error:
            cause = str(error) if isinstance(error, MayMixRows) else "it does not run on any number of rows"
            raise StaysFixed(
                f"it takes exactly {size} rows at once, since {cause}; export it with a free batch axis, or "
                "with a batch of 1"
            ) from error
    return freed, (f"Its batch size was fixed at {size}. Its rows stay apart, so it now takes any number.",)


def _freed(
    model: onnx.ModelProto, inputs: Sequence[onnx.ValueInfoProto], size: int, folder: Path
) -> onnx.ModelProto:
    freed, path = onnx.ModelProto(), folder / "graph.onnx"
    freed.CopyFrom(model)
    freed.ir_version = max(freed.ir_version, 4)
    del freed.graph.input[:]
    freed.graph.input.extend(inputs)
    onnx.save(freed, path, save_as_external_data=True, location="weights", size_threshold=2048)
    freed = inliner.inline_local_functions(freed) if freed.functions else freed
    onnx.save(freed, path)
    original = unoptimised_session(freed.SerializeToString(), folder).run
    examples = _examples(inputs, original)

    follow_the_batch(freed, size, functools.partial(_traced, path, examples[0]))
    del freed.graph.value_info[:]
    for value in (*freed.graph.input, *freed.graph.output):
        for axis in value.type.tensor_type.shape.dim[:1]:
            axis.dim_param = _BATCH
    onnx.save(freed, path)
    check_rows_stay_apart(OnnxGraph(path), examples)
    # More rows than before reveal a constant that merely cuts the batch at its old size.
    run, rows = unoptimised_session(freed.SerializeToString(), folder).run, [*range(size), size - 1][::-1]
    for feeds in examples:
        expected = {name: array[rows] for name, array in original(feeds).items()}
        if found := difference(run({name: array[rows] for name, array in feeds.items()}), expected):
            raise MayMixRows(f"its answers change with the other rows ({found})")
    onnx.load_external_data_for_model(freed, str(folder))
    return freed


def _traced(path: Path, feeds: Tensors, shapes: Sequence[str], values: Sequence[str]) -> Sequence[np.ndarray]:
    return OnnxGraph(path).tracer(shapes, values)(feeds)


def _examples(inputs: Sequence[onnx.ValueInfoProto], run: Callable[[Tensors], Tensors]) -> list[Tensors]:
    """Returns one input for each shape on which the graph runs."""
    specs = [
        TensorSpec(
            each.name,
            helper.tensor_dtype_to_np_dtype(each.type.tensor_type.elem_type).name,
            tuple(max(axis.dim_value, 0) or None for axis in each.type.tensor_type.shape.dim),
        )
        for each in inputs
    ]
    tried: dict[object, Tensors | None] = {}

    def runs(feeds: Tensors) -> bool:
        if (key := tuple(array.shape for array in feeds.values())) not in tried:
            tried[key] = None
            with contextlib.suppress(Exception):
                run(feeds)
                tried[key] = feeds
        return tried[key] is not None

    if not tensor_probes(specs, (), runs):
        raise MayMixRows("no input was found on which it runs")
    return [feeds for feeds in tried.values() if feeds]
