"""The reference: the imported graph, unoptimised, after the exact pre-processing."""

from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from haizen.compiler.checking import probes
from haizen.compiler.checking.samples import Sample
from haizen.compiler.independence.verdict import why_rows_may_mix
from haizen.core.errors import SetupError, one_line
from haizen.core.tensors import Tensors
from haizen.host import cpu
from haizen.runtime.bundles.checks import Check
from haizen.runtime.bundles.loading import LoadedBuild
from haizen.runtime.bundles.manifest import Layout, Model
from haizen.tasks.base import Prepared, Task, create_task
from haizen.tasks.comparator import difference


class Reference:
    def __init__(self, folder: Path, model: Model, task: Task[Any]) -> None:
        self._folder, self._model, self._task = folder, model, task
        self._compiler = task.compiler()
        self._exact = create_task(model.task.with_exact_decoding(), model.graph, folder)
        # Beside live traffic, threads on every core would mostly spin while they wait for each other.
        threads = max(1, cpu.cores() // 2) if cpu.is_in_the_background() else cpu.cores()
        self._build = LoadedBuild(folder, model.reference_build, Layout(), threads, task)
        try:
            self._build.runner.session(None, alone=True)
        except Exception as error:
            engine = "TensorFlow" if model.reference else "ONNX Runtime"
            raise SetupError(f"{engine} cannot load the graph: {one_line(error)}") from error

    def answer(self, feeds: Tensors) -> Tensors:
        return self._build.run([feeds])[0]

    def prepare_exactly(self, instance: Any, parameters: Mapping[str, Any] = {}) -> Prepared:
        return self._exact.prepare(instance, parameters, {})

    def _try(self, feeds: Tensors) -> Tensors | None:
        try:
            return self.answer(feeds)
        except Exception:
            return None

    def probe_checks(self, integer_inputs: Collection[str]) -> list[Check]:
        model, compiler = self._model, self._compiler
        if self._task.signature.takes == "tensors":
            tried: dict[int, Check] = {}

            def runs(feeds: Tensors) -> bool:
                check = tried[id(feeds)] = Check(feeds, self._try(feeds))
                return check.expected is not None

            made = probes.tensor_probes(model.graph.inputs, model.buckets, runs)
            large = probes.large_value_probes(made[0], integer_inputs) if made else []
            return [tried[id(feeds)] for feeds in made] + [Check(feeds, self._try(feeds)) for feeds in large]
        made = compiler.probes(model.task, model.buckets, lambda each: self._task.prepare(each, {}, {}).feeds)
        indices = integer_inputs if compiler.index_inputs is None else compiler.index_inputs
        large = probes.large_value_probes(made[0], indices)
        refused = [Check(feeds, None) for feeds in large if self._try(feeds) is None]
        return [Check(feeds, self.answer(feeds)) for feeds in made] + refused

    def sample_check(self, sample: Sample) -> Check:
        try:
            expected = self.answer(sample.feeds)
        except Exception as error:
            raise SetupError(f"the model fails on one of the samples: {one_line(error)}") from error
        exact = self.prepare_exactly(sample.instance).feeds
        same = all(np.array_equal(exact[name], array) for name, array in sample.feeds.items())
        return Check(sample.feeds, expected, expected if same else self.answer(exact))

    def why_rows_are_not_joined(self, checks: Sequence[Check]) -> str | None:
        """Returns why requests may not be batched together, or None if they may.

        The graph's structure must show that rows stay apart, and batched answers must confirm it.
        """
        if reason := why_rows_may_mix(self._folder, self._model, self._model.reference_build, checks):
            return reason
        return None if self._batches_alike(checks) else "batched and single answers were not seen to match"

    def _batches_alike(self, checks: Sequence[Check]) -> bool:
        """Whether batched and single answers match, in several orders, for inputs whose answers differ."""
        answered = [(check.feeds, check.expected) for check in checks if check.expected][:16]
        if all(difference(expected, answered[0][1]) is None for _, expected in answered):
            return False
        batched = self._build.with_max_batch(8)
        for order in (answered, answered[::-1], answered[1:3]):
            instances = [feeds for feeds, _ in order]
            if order is answered and not batched.batcher.joins_rows(instances):
                return False
            try:
                numbers = list(map(self._task.comparator.kept, batched.run_all(instances)))
            except Exception:
                return False
            if any(difference(found, expected) for found, (_, expected) in zip(numbers, order, strict=True)):
                return False
        return True

    def check_export(
        self, original: Callable[[Tensors], Sequence[Any]], framework: str, checks: Sequence[Check]
    ) -> int:
        """Compare the graph with the framework that it came from. Returns the number of inputs compared."""
        names = [spec.name for spec in self._model.graph.outputs]
        compared, cause = 0, ""
        for check in checks:
            if check.expected is None:
                continue
            try:
                outputs = original(self.graph_feeds(check.feeds))
            except Exception as error:
                cause = f" ({one_line(error, 160)})"
                continue  # The original refuses this shape, so there is nothing to compare.
            numbers = self._task.read(check.feeds, dict(zip(names, outputs, strict=True)))
            if found := self._task.comparator.difference(check.expected, numbers):
                raise SetupError(f"the ONNX export does not answer as {framework} does: {found}")
            compared += 1
        if not compared:
            raise SetupError(
                f"the ONNX export could not be checked against {framework}{cause}; give --input-shapes"
            )
        return compared

    def graph_feeds(self, feeds: Tensors) -> Tensors:
        """Converts the task's feeds to the inputs of the model's own graph."""
        return self._compiler.graph_feeds(self._model.task, self._model.graph, feeds)
