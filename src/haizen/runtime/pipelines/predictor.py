"""The predictor that serves a pipeline: it loads the fused steps, checks the graph, and reads the inputs."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import msgspec

from haizen.core import notices
from haizen.core.bare_graph import IN_A_STEP, advise_on_raw_input
from haizen.core.errors import HaizenError, SetupError
from haizen.core.predictor import PREDICTORS, Call, Description, Signature
from haizen.core.settings import MAX_CONCURRENCY
from haizen.core.task_schema import PICTURE_FORMAT
from haizen.host.child import explain
from haizen.modalities.values import Picture, with_images_encoded
from haizen.runtime.pipelines import pictures
from haizen.runtime.pipelines.checking import Checker
from haizen.runtime.pipelines.flow import Flow
from haizen.runtime.pipelines.graph import Graph, Node, TypeName, naming
from haizen.runtime.pipelines.runners import Asker, Fused, Runner, Separate
from haizen.runtime.pipelines.scripts import HINTS
from haizen.runtime.pipelines.values import guarded
from haizen.runtime.python.arguments import Arguments
from haizen.runtime.python.hints import Schema
from haizen.runtime.python.reader import Reader, image_file_in
from haizen.runtime.worker.lane import TIMING
from haizen.serialization.instances import each_instance

# For each separate step: its description, and how many requests keep its workers busy.
Children = Mapping[str, tuple[dict[str, Any], int]]


class PipelinePredictor:
    def __init__(self, name: str, graph: dict[str, Any], children: Children, link: str) -> None:
        self._graph = plan = msgspec.convert(graph, Graph)
        with naming(plan.origin):
            runners = {node.name: _runner(node, children, link) for node in plan.nodes}
            descriptions = {step: runner.description for step, runner in runners.items()}
            checker = Checker(plan, descriptions)
            kinds = {each: checker.types[each].kind for each in plan.inputs}
            self._defaults = {k: v.default for k, v in plan.inputs.items() if v.default is not msgspec.UNSET}
            readers = {each: _reader(each, kind) for each, kind in kinds.items()}
            with naming("a default"):
                self._defaults = {
                    k: v if v is None else readers[k].read(v) for k, v in self._defaults.items()
                }
        required = [each for each in kinds if each not in self._defaults]
        self._arguments = Arguments(readers, required, name)
        # A lone input that has no declared type is an array if the first step is a bare graph.
        self._first_step = descriptions[plan.nodes[0].name] if len(kinds) == 1 else None
        lanes = min(max(runner.width for runner in runners.values()), MAX_CONCURRENCY)
        self._flow = Flow(plan, checker.steps, runners, lanes)
        parameters = tuple(reader.parameter for reader in readers.values())
        self.description = Description(
            (
                Signature(
                    "pipeline",
                    "arguments",
                    "value",
                    parameters=parameters,
                    refused_settings=_settings_of(descriptions.values()),
                ),
            ),
            build="pipeline",
            lanes=lanes,
            retry="never" if any(each.retry == "never" for each in descriptions.values()) else "always",
            schemas={
                "parameters": {each: reader.schema for each, reader in readers.items()},
                "required": required,
                "answer": {},
                "components": {},
                "documentation": f"Steps: {', '.join(runners)}.",
                **plan.about,
            },
        )

    def predict(self, calls: Sequence[Call], alone: bool) -> list[list[Any] | Exception]:
        (call,) = calls
        seconds, told = dict[str, float](), list[dict[str, str]]()

        def answer(values: dict[str, Any]) -> Any:
            asker = Asker(call.is_wanted, {}, alone)
            value = self._flow.run(values, asker, seconds)
            # Instance numbers in a step's notices do not refer to the request's instances, so they are
            # dropped.
            told.append(notices.without_instances(asker.notices))
            return with_images_encoded(value) if len(call.instances) > 1 else value

        answers = each_instance(self._inputs_of(call), answer)
        call.notices |= notices.joined(told)
        call.notices[TIMING] = self._flow.timings.as_a_header(seconds)
        return [answers]

    def _inputs_of(self, call: Call) -> list[dict[str, Any]]:
        try:
            given = self._arguments.read(call)
        except HaizenError as error:
            if self._first_step:
                advise_on_raw_input(error, self._first_step, IN_A_STEP)
            raise
        return [guarded(self._defaults) | each for each in given] if self._defaults else given


def _settings_of(steps: Iterable[Description]) -> tuple[str, ...]:
    """Returns the parameters that a client might expect the pipeline to pass on to its models."""
    names = ["top_k", "threshold", "draw"]
    for signature in (step.signatures[0] for step in steps):
        names += [each.name for each in signature.schema.parameters if each != PICTURE_FORMAT]
        names += signature.refused_settings
    return tuple(dict.fromkeys(names))


def _runner(node: Node, children: Children, link: str) -> Runner:
    if node.name in children:
        description, width = children[node.name]
        return Separate(node, msgspec.convert(description, Description), width, link)
    assert node.launch
    try:
        predictor = PREDICTORS[node.launch.predictor](**node.launch.arguments)
    except Exception as error:
        raise SetupError(f"step {node.name!r}: {explain(error)}") from None
    return Fused(node, predictor, node.launch.lanes)


class _PictureReader(Reader):
    """Leaves an image file undecoded, since a model can decode a large photo at a fraction of its size."""

    def read(self, raw: Any) -> Any:
        from haizen.modalities.image.decode import ImageFile

        if isinstance(raw, Picture) or pictures.is_opened(raw) or pictures.are_pixels(raw):
            return raw  # The value comes from an enclosing pipeline.
        try:
            ImageFile(data := image_file_in(raw))
        except HaizenError as error:
            error.args = (f"{self.parameter.name}: {error}",)
            raise
        return Picture(data, "application/octet-stream")


def _reader(name: str, kind: TypeName) -> Reader:
    return (_PictureReader if kind == "image" else Reader)(name, HINTS[kind], "{name}", Schema())
