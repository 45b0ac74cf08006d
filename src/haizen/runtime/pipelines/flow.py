"""Runs one request through the steps. A step runs once its inputs are ready; branches run in parallel."""

import contextvars
import time
import traceback
from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any

from haizen.core import stages
from haizen.core.errors import BadInput, Cancelled, HaizenError, ModelError, one_line
from haizen.modalities.json_object.fields import as_json_value, split_parameters, with_fields
from haizen.runtime.pipelines.checking import Checked
from haizen.runtime.pipelines.graph import Graph, Wiring, references_in
from haizen.runtime.pipelines.references import ITEM, SKIPPED, Items, Reference, is_a_list
from haizen.runtime.pipelines.runners import Asker, Fused, Runner
from haizen.runtime.pipelines.timings import Timings
from haizen.runtime.pipelines.values import Unfit, guarded, kind_of
from haizen.runtime.worker.batch_trace import BATCH_TRACE

Values = dict[str, Any]


class Stage:
    """One step, connected to its inputs and to the runner that executes it."""

    def __init__(self, checked: Checked, runner: Runner, shared: set[str], inputs: Mapping[str, Any]) -> None:
        self.name, self.needs = checked.node.name, Wiring.of(checked.node.step).needs
        self._wiring, self._optional, self._outputs = checked.wiring, checked.optional, checked.outputs
        self._runner, self._signature = runner, runner.description.signatures[0]
        self._shared_fields, self._parameters = split_parameters(
            checked.node.step.parameters, self._signature
        )
        self._takes_arguments = self._signature.takes == "arguments"
        self._settings = checked.settings
        may_change_them = self._takes_arguments and isinstance(runner, Fused)
        self._guarded = _inputs_that_others_read(checked.wiring, shared) if may_change_them else set()
        self._reads_only_the_request = self.needs <= inputs.keys()

    def run(self, values: Values, asker: Asker) -> Any:
        try:
            return self._value(values, asker)
        except Exception as error:
            raise self._named(error) from None

    def _value(self, values: Values, asker: Asker) -> Any:
        if not (each := self._wiring.each):
            given = self._given(values)
            return SKIPPED if given is SKIPPED else self._answers([given], values, asker)[0]
        when = self._wiring.when
        if when and when.path.root != ITEM and not when.holds(values):
            return SKIPPED
        if (items := each.read(values)) is SKIPPED:
            return SKIPPED
        if not is_a_list(items):
            raise Unfit(f"`each` takes a list, but {each} is {kind_of(items)}")
        scope = {name: values[name] for name in self.needs}
        every = Items(self._given(scope | {ITEM: item}) for item in items)
        wanted = [position for position, given in enumerate(every) if given is not SKIPPED]
        try:
            answers = self._answers([every[position] for position in wanted], values, asker)
        except HaizenError as error:
            if "item" in error.__dict__:
                error.__dict__["place"] = f", item {wanted[error.__dict__['item']]}"
            raise
        for position, answer in zip(wanted, answers, strict=True):
            every[position] = answer
        return every

    def _given(self, values: Values) -> Any:
        inputs, when = self._wiring.inputs, self._wiring.when
        if when and not when.holds(values):
            return SKIPPED
        if isinstance(inputs, Reference):
            return _plain(value) if (value := inputs.read(values)) is not SKIPPED else SKIPPED
        given = guarded(self._parameters) if self._parameters and self._takes_arguments else {}
        for name, reference in inputs.items():
            if (value := reference.read(values)) is not SKIPPED:
                given[name] = guarded(_plain(value)) if name in self._guarded else _plain(value)
            elif name not in self._optional:
                return SKIPPED
        return given

    def _answers(self, items: list[Any], values: Values, asker: Asker) -> list[Any]:
        parameters = {} if self._takes_arguments else dict(self._parameters)
        for name, reference in self._settings.items():
            if (value := _plain(reference.read(values))) is not None:
                parameters[name] = as_json_value(value)
        if self._shared_fields:
            items = [with_fields(each, self._shared_fields, self._signature) for each in items]
        answers = self._runner.run(items, parameters, asker)
        if self._outputs:
            return [{name: each[own] for name, own in self._outputs.items()} for each in answers]
        return answers

    def _named(self, error: Exception) -> HaizenError:
        if not isinstance(error, HaizenError):
            traceback.print_exception(error)
            error = ModelError(f"{type(error).__name__}: {one_line(error)}")
        message = str(error).removeprefix("the model failed: ")
        named = HaizenError(f"step {self.name!r}{error.__dict__.get('place', '')}: {message}")
        kind: HaizenError | type[HaizenError] = error
        if isinstance(error, Unfit):
            kind = BadInput if self._reads_only_the_request else ModelError
        named.status, named.code = kind.status, kind.code
        return named


def _inputs_that_others_read(wiring: Wiring, shared: set[str]) -> set[str]:
    """Returns the step's inputs that are also read by other steps, or by its runs for other items."""
    inputs = wiring.inputs if isinstance(wiring.inputs, dict) else {}
    if wiring.each:
        others = shared | Wiring(inputs).needs - {ITEM}
        shared = others | ({ITEM} if Wiring(wiring.each).needs & others else set())
    return {name for name, reference in inputs.items() if Wiring(reference).needs & shared}


def _plain(value: Any) -> Any:
    """Replaces SKIPPED with None, also among a list's items, before a value is passed on.

    Only a step with `each` sees that an item was skipped.
    """
    if type(value) is Items:
        return [None if each is SKIPPED else each for each in value]
    return None if value is SKIPPED else value


class Flow:
    def __init__(
        self, graph: Graph, steps: Sequence[Checked], runners: Mapping[str, Runner], lanes: int
    ) -> None:
        self._outputs = references_in(graph.outputs)
        readers = Counter(name for each in steps for name in Wiring.of(each.node.step).needs)
        readers.update(Wiring(self._outputs).needs)
        shared = {name for name, count in readers.items() if count > 1}
        self._stages = [Stage(each, runners[each.node.name], shared, graph.inputs) for each in steps]
        self._is_a_chain = all(
            a.name in b.needs for a, b in zip(self._stages, self._stages[1:], strict=False)
        )
        self._threads = ThreadPoolExecutor(lanes * len(steps), "step")
        self.timings = Timings([each.name for each in self._stages])

    def run(self, values: Values, asker: Asker, seconds: dict[str, float]) -> Any:
        """`values` starts as the inputs. Each step that runs adds its time to `seconds`."""
        if self._is_a_chain:
            for stage in self._stages:
                values[stage.name] = self._timed(stage, values, asker, seconds)
        else:
            self._run_branches(values, asker, seconds)
        try:
            if isinstance(self._outputs, Reference):
                return _plain(self._outputs.read(values))
            return {name: _plain(each.read(values)) for name, each in self._outputs.items()}
        except HaizenError as error:
            raise ModelError(f"outputs: {error}") from None

    def _timed(self, stage: Stage, values: Values, asker: Asker, seconds: dict[str, float]) -> Any:
        started = time.perf_counter()
        try:
            value = stage.run(values, asker)
        except HaizenError as error:
            self._note(stage.name, started, error.status != Cancelled.status)
            raise
        if value is not SKIPPED:
            seconds[stage.name] = seconds.get(stage.name, 0) + self._note(stage.name, started, False)
        return value

    def _note(self, step: str, started: float, has_failed: bool) -> float:
        """Records a step's run in the timings and the trace, and returns its duration in seconds."""
        ended = time.perf_counter()
        self.timings.add(step, ended - started, has_failed)
        if batch_trace := BATCH_TRACE.get():
            batch_trace.on_step(step, started, ended, has_failed)
        return ended - started

    def _run_branches(self, values: Values, asker: Asker, seconds: dict[str, float]) -> None:
        waiting, running, failures = list(self._stages), dict[Future[Any], Stage](), list[BaseException]()
        beside_others = Asker(lambda: asker.is_wanted() and not failures, asker.notices, alone=False)
        aside: list[list[stages.Claim]] = []

        def run_aside(stage: Stage) -> Any:
            aside.append(stages.collect())
            return self._timed(stage, values, beside_others, seconds)

        while running or (waiting and not failures):
            ready = [] if failures else [each for each in waiting if each.needs <= values.keys()]
            waiting = [each for each in waiting if each not in ready]
            if len(ready) == 1 and not running:
                values[ready[0].name] = self._timed(ready[0], values, asker, seconds)
                continue
            for each in ready:
                running[self._threads.submit(contextvars.copy_context().run, run_aside, each)] = each
            # Running branches are awaited even after a failure. The lane must stay busy while they run, so
            # that a branch that hangs is detected.
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                stage = running.pop(future)
                if error := future.exception():
                    failures.append(error)
                else:
                    values[stage.name] = future.result()
        stages.collected().extend(claim for claims in aside for claim in claims)
        if failures:
            raise failures[0]
