"""A pipeline as users write it, and as the front and the workers get it. See docs/models/pipelines.md."""

import graphlib
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

from msgspec import UNSET, Struct, field
from msgspec.structs import replace

from haizen.core.errors import HaizenError, SetupError
from haizen.core.model_spec import (
    ModelSpec,
    Text,
)
from haizen.core.predictor import Launch
from haizen.core.strict import hint
from haizen.runtime.pipelines.references import ITEM, Condition, Path, Reference, quoted

MAX_STEPS = 200
_MAX_NESTING = 4
TypeName = Literal["any", "image", "text", "bytes", "array", "number", "integer", "boolean", "list", "object"]
# One reference, references by name, or names that each stand for themselves.
Wires = str | dict[str, str] | tuple[str, ...]
_NAME = re.compile(r"[^\W\d][\w-]{0,99}")


class Input(Struct, frozen=True, omit_defaults=True):
    type: TypeName = "any"
    default: Any = UNSET


class Step(ModelSpec, frozen=True, kw_only=True):
    script: Text = ""
    inputs: Wires | None = None  # None means the previous step's value.
    outputs: dict[str, TypeName] | tuple[str, ...] = ()  # A script's variables.
    parameters: dict[str, Any] = field(default_factory=dict)
    each: str = ""
    when: str = ""
    separate: bool = False

    @property
    def wants_its_own_workers(self) -> bool:
        return self.separate or bool(self.env or self.timeout or self.scaling())


class Definition(Struct, frozen=True):
    steps: dict[str, Step]
    inputs: dict[str, TypeName | Input] = {}
    outputs: Wires | None = None  # None means the last step's value.


class Node(Struct, frozen=True, kw_only=True):
    name: str
    step: Step  # The step's paths are absolute here, and a script's path is in `source`.
    # The name of a step preparer, which makes a Launch from this node and a new folder. If this is empty, the
    # step is prepared like any other model source.
    prepare: str = ""
    settings: dict[str, Any] = {}  # The step preparer reads these.
    launch: Launch | None = None
    code_folder: str = ""  # The folder that the step imports from, if it is code that can share a worker.
    keeps_bytes: bool = False  # If true, a handler's reply is passed on as bytes and not parsed.
    output_names: tuple[str, ...] = ()  # These names select a graph's outputs.
    may_rename: bool = False  # If true, names that the graph does not have are given to its outputs in order.
    import_paths: tuple[str, ...] = ()  # Other folders that the step's code imports from.
    attempts: int = 1


class Graph(Struct, frozen=True, kw_only=True):
    origin: str  # Names the pipeline in error messages.
    folder: str = ""  # The folder from which the packages of the pipeline's functions are imported.
    inputs: dict[str, Input]
    nodes: tuple[Node, ...]
    outputs: Wires
    predictor: str = "pipeline"
    about: dict[str, Any] = {}  # Metadata about the pipeline, which a platform's routes return.


@dataclass(frozen=True)
class Wiring:
    """What one step reads."""

    inputs: Reference | dict[str, Reference]
    each: Reference | None = None
    when: Condition | None = None

    @classmethod
    def of(cls, step: Step) -> "Wiring":
        return cls(
            references_in(step.inputs or {}),
            Reference.of(step.each) if step.each else None,
            Condition.of(step.when) if step.when else None,
        )

    @property
    def paths(self) -> list[Path]:
        references = list(self.inputs.values()) if isinstance(self.inputs, dict) else [self.inputs]
        found = [path for each in (*references, self.each) if each for path in each.paths]
        return found + ([self.when.path] if self.when else [])

    @property
    def needs(self) -> set[str]:
        return {path.root for path in self.paths} - ({ITEM} if self.each else set())


def references_in(wires: Wires) -> Reference | dict[str, Reference]:
    if isinstance(wires, str):
        return Reference.of(wires)
    named = wires if isinstance(wires, dict) else {name: name for name in wires}
    return {name: Reference.of(text) for name, text in named.items()}


@contextmanager
def naming(what: str, *keys: str) -> Iterator[None]:
    """Prefixes any error in the block with `what`. `keys` locate that part of the pipeline's file."""
    try:
        yield
    except HaizenError as error:
        raise SetupError(f"{what}: {error}").at_key(*keys, *error.key_path) from None


def check_nesting(depth: int) -> None:
    if depth >= _MAX_NESTING:
        raise SetupError(f"pipelines may lie {_MAX_NESTING} deep in each other; does one hold itself?")


def graph_of(definition: Definition, origin: str) -> Graph:
    """Builds the graph of a definition, filling in the default inputs and outputs."""
    given = {
        name: each if isinstance(each, Input) else Input(each) for name, each in definition.inputs.items()
    }
    inputs = given or {"input": Input()}
    for name in (*inputs, *definition.steps):
        if not _NAME.fullmatch(name) or name in (ITEM, "or", "not"):
            raise SetupError(
                f"{name[:110]!r} cannot name a step or an input; start with a letter, go on with letters, "
                f"digits, '_' and '-', and avoid {ITEM}, or and not"
            ).at_key("steps" if name in definition.steps else "inputs", name)
    nodes, before = [], quoted(next(iter(inputs)))
    for name, step in definition.steps.items():
        if bool(step.script) == bool(step.source or step.command):
            raise SetupError(f"step {name!r} needs either a source or a script").at_key("steps", name)
        if bool(step.script) != bool(step.outputs):
            raise SetupError(
                f"step {name!r}: a script needs `outputs`, which name its variables; no other step has them"
            ).at_key("steps", name)
        if step.inputs is None:
            step = replace(step, inputs=ITEM if step.each else before)
        nodes.append(Node(name=name, step=step))
        before = quoted(name)
    return Graph(origin=origin, inputs=inputs, nodes=tuple(nodes), outputs=definition.outputs or before)


def in_order(graph: Graph) -> Graph:
    """Sorts the steps so that each follows those it reads. Refuses an unknown name and a cycle."""
    nodes = {node.name: node for node in graph.nodes}
    if not 0 < len(nodes) <= MAX_STEPS:
        raise SetupError(f"a pipeline has from 1 to {MAX_STEPS} steps; this has {len(nodes)}")
    if twice := nodes.keys() & graph.inputs.keys():
        raise SetupError(f"{min(twice)!r} names both an input and a step")

    def known(needs: set[str]) -> set[str]:
        for name in sorted(needs - nodes.keys() - graph.inputs.keys()):
            advice = hint(name, [*graph.inputs, *nodes], "names")
            raise SetupError(
                f"{ITEM} exists only in a step that has `each`"
                if name == ITEM
                else f"there is no step or input {name!r}; {advice}"
            )
        return needs & nodes.keys()

    sorter: graphlib.TopologicalSorter[str] = graphlib.TopologicalSorter(dict.fromkeys(nodes, ()))
    for name, node in nodes.items():
        with naming(f"step {name!r}", "steps", name):
            wiring = Wiring.of(node.step)
            sorter.add(
                name, *sorted(known(wiring.needs | (Wiring(wiring.each).needs if wiring.each else set())))
            )
    with naming("outputs", "outputs"):
        known(Wiring(references_in(graph.outputs)).needs)
    try:
        return replace(graph, nodes=tuple(nodes[name] for name in sorter.static_order()))
    except graphlib.CycleError as error:
        raise SetupError(f"the steps form a cycle: {' -> '.join(error.args[1])}") from None
