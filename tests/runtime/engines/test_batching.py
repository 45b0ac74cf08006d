"""Joining, padding and splitting, on every engine, whichever a compile would choose."""

import numpy as np
import pytest
from models import save_graph

from haizen.runtime.engines.base import installed_engines
from haizen.runtime.engines.batching import Batcher
from haizen.runtime.engines.runner import Runner

GRAPH = """(float[N, L] x) => (float[N] total, int64[2] shape) {
    total = ReduceSum<keepdims = 0>(x, axis)
    shape = Shape(x)
}"""


class Recording(Runner):
    """Keeps the shape that the graph itself saw in each run."""

    def run(self, feeds, alone=True):
        outputs = super().run(feeds, alone)
        self.seen.append(tuple(outputs.pop("shape")))
        return outputs


@pytest.mark.parametrize("engine", installed_engines())
@pytest.mark.parametrize(
    ("max_batch", "padding", "buckets", "shapes", "runs"),
    [
        (1, None, [], [(1, 2), (1, 2)], [(1, 2), (1, 2)]),
        (4, None, [], [(1, 2), (2, 2), (1, 3), (2, 2), (9, 2)], [(3, 2), (9, 2), (2, 2), (1, 3)]),
        (4, None, [(1, 2), (4, 2)], [(1, 2), (2, 2)], [(4, 2)]),
        (4, {"x": 0}, [], [(1, 2), (1, 5), (1, 40)], [(2, 5), (1, 40)]),
        (
            2,
            {"x": 0},
            [(2, 32), (1, 8), (2, 8)],
            [(1, 2), (1, 5), (1, 20), (1, 40)],
            [(2, 8), (2, 32), (1, 40)],
        ),
    ],
)
def test_each_instance_gets_its_own_rows(tmp_path, engine, max_batch, padding, buckets, shapes, runs):
    graph = save_graph(tmp_path / "m.onnx", GRAPH, axis=np.array([1]))
    runner = Recording(installed_engines()[engine], graph, "float32", cores=2, lanes=2)
    runner.buckets, runner.seen = [{"x": shape} for shape in buckets], []
    batcher = Batcher(runner, max_batch, padding)
    instances = [{"x": np.random.default_rng(n).random(shape, np.float32)} for n, shape in enumerate(shapes)]
    groups = list(batcher.groups(instances))
    for group in groups:
        for position, outputs in zip(
            group, batcher.run([instances[each] for each in group], False), strict=True
        ):
            np.testing.assert_allclose(outputs["total"], instances[position]["x"].sum(axis=1), rtol=1e-5)
    assert sorted(position for group in groups for position in group) == list(range(len(shapes)))
    assert runner.seen == runs
