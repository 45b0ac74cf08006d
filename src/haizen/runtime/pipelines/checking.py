"""Type-checks each step's inputs against what the step takes, once all the steps are loaded."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from haizen.core.bare_graph import IN_A_STEP, about_raw_input, advise_on_raw_input
from haizen.core.errors import SetupError
from haizen.core.modality import modality_named
from haizen.core.predictor import Description, Signature
from haizen.core.strict import hint
from haizen.modalities.json_object.fields import make_an_object, split_parameters, without_fields
from haizen.modalities.table.row_values import places_by_name
from haizen.runtime.pipelines import types
from haizen.runtime.pipelines.graph import Graph, Node, Wiring, naming, references_in
from haizen.runtime.pipelines.references import ITEM, Condition, Path, Reference
from haizen.runtime.pipelines.settings import check_parameters, schemas_of, settings_among
from haizen.runtime.pipelines.types import ANY, Ports, Type
from haizen.tasks.common import parameters

_RAW_KINDS = ("text", "image", "bytes")
_TYPES_OF_CONSTANTS = {str: ("text",), bool: ("boolean",), int: ("number", "integer", "array")}
_TYPES_OF_CONSTANTS[float] = _TYPES_OF_CONSTANTS[int]


@dataclass(frozen=True)
class Checked:
    node: Node
    wiring: Wiring  # A function's or a script's inputs are all by name.
    settings: dict[str, Reference]  # The inputs that set a model's parameters, such as top_k.
    optional: frozenset[str]  # The inputs that the step can run without.
    outputs: dict[str, str]  # The graph's own name for each of `node.output_names`.


class Checker:
    def __init__(self, graph: Graph, descriptions: Mapping[str, Description]) -> None:
        self.types = {name: Type(each.type) for name, each in graph.inputs.items()}
        self._untyped = {name for name, each in graph.inputs.items() if each.type == "any"}
        self.steps: list[Checked] = []
        for node in graph.nodes:
            with naming(f"step {node.name!r}"):
                self.steps.append(self._check(node, descriptions[node.name]))
        with naming("outputs"):
            for path in Wiring(references_in(graph.outputs)).paths:
                self._type_at(path)

    def _check(self, node: Node, description: Description) -> Checked:
        wiring, ports = Wiring.of(node.step), types.ports_of(description)
        signature, needs, settings = description.signatures[0], wiring.paths, {}
        shared, constants = split_parameters(node.step.parameters, signature)
        if modality_named(signature.takes).is_one_value and isinstance(wiring.inputs, dict):
            settings = {name: wiring.inputs[name] for name in settings_among(wiring.inputs, signature)}
            wiring = replace(wiring, inputs={k: v for k, v in wiring.inputs.items() if k not in settings})
            for name, reference in settings.items():
                if any(path.root == ITEM for path in reference.paths):
                    raise SetupError(f"{name!r} is the same for every item, so it cannot come from one")
                self._expect_a_setting(reference, types.type_of_a_schema(schemas_of(signature)[name]), name)
        if wiring.each:
            self._expect(wiring.each, Type("list"), "`each`")
            self.types[ITEM] = self._type_at(wiring.each.paths[0]).item or ANY
        if wiring.when:
            self._check_condition(wiring.when)
        if ports:
            try:
                wiring = replace(wiring, inputs=self._bound(node, wiring, ports, description))
            except SetupError as error:
                advise_on_raw_input(error, description, IN_A_STEP)
                raise
        elif (columns := signature.columns) and isinstance(wiring.inputs, dict):
            places_by_name(list(wiring.inputs), columns)
        elif make_an_object([*self._names_in(wiring.inputs), *shared], signature):
            self._check_fields(wiring.inputs, shared, signature)
        elif (wanted := types.input_of(description)) != ANY:
            given = list(wiring.inputs.values()) if isinstance(wiring.inputs, dict) else [wiring.inputs]
            if len(given) != 1:
                raise SetupError(
                    f"it takes one input, {wanted}; got {len(given)}{_other_task(wiring, description)}"
                )
            self._expect(given[0], wanted, "it")
            wiring = replace(wiring, inputs=given[0])
        for path in needs:
            self._type_at(path)
        gives = ports.gives if ports else types.answer_of(description)
        if signature.takes == "rows" and isinstance(wiring.inputs, Reference):
            gives = ANY  # The model may be given a whole table, and then answers with a list.
        if signature.takes != "arguments":
            check_parameters(constants, signature)
            gives = Type("image") if parameters.is_on(constants, "draw") else gives
            gives = ANY if "draw" in settings else gives
        outputs = _outputs_named(node, gives) if signature.gives == "tensors" else {}
        if outputs and gives.fields:
            gives = Type("object", fields={name: gives.fields[own] for name, own in outputs.items()})
        self.types[node.name] = types.list_of(gives) if wiring.each else gives
        optional = frozenset(ports.takes.keys() - set(ports.required) if ports else ())
        return Checked(node, wiring, settings, optional, outputs)

    def _bound(
        self, node: Node, wiring: Wiring, ports: Ports, description: Description
    ) -> Reference | dict[str, Reference]:
        inputs, is_a_graph = wiring.inputs, description.signatures[0].takes == "tensors"
        if not isinstance(inputs, dict):
            given = self._type_at(inputs.paths[0])
            if is_a_graph and (given.kind == "object" or (given == ANY and len(ports.takes) > 1)):
                if given.fields is not None:  # The object holds the graph's input tensors by name.
                    fields = {name: _field(inputs, name) for name in given.fields}
                    if len(fields) == len(ports.takes) == 1:
                        fields = dict(zip(ports.takes, fields.values(), strict=True))
                    return self._bound(node, Wiring(fields), ports, description)
                return inputs
            inputs = {next(iter(ports.takes)): inputs}
        if is_a_graph:  # In TensorFlow, a node's first output may be named with or without ":0".
            own = {name.removesuffix(":0"): name for name in ports.takes}
            inputs = {own.get(name.removesuffix(":0"), name): each for name, each in inputs.items()}
        constants = {} if is_a_graph else node.step.parameters
        for name in (*inputs, *constants):
            if name not in ports.takes:
                raise SetupError(f"it takes no {name!r}; {hint(name, ports.takes, 'inputs')}")
            if name in inputs and name in constants:
                raise SetupError(f"{name!r} is both an input and a parameter")
        for name, constant in constants.items():
            given = ANY if constant is None else types.type_of_a_hint(type(constant))
            if not types.fits(given, wanted := ports.takes[name]):
                raise SetupError(f"{name!r} takes {wanted}, but the parameter {constant!r:.60} is {given}")
        if missing := [name for name in ports.required if name not in inputs and name not in constants]:
            refusal = SetupError(f"nothing gives it {missing[0]!r}; it takes: {', '.join(ports.takes)}")
            kinds = (self._type_at(each.paths[0]).kind for each in inputs.values())
            raise about_raw_input(refusal, is_a_graph and any(kind in _RAW_KINDS for kind in kinds))
        for name, reference in inputs.items():
            self._expect(reference, ports.takes[name], repr(name))
        return inputs

    def _names_in(self, inputs: Reference | dict[str, Reference]) -> list[str]:
        return list(inputs if isinstance(inputs, dict) else self._type_at(inputs.paths[0]).fields or ())

    def _check_fields(
        self, inputs: Reference | dict[str, Reference], shared: Mapping[str, object], signature: Signature
    ) -> None:
        """Checks the inputs of a model that takes an object. `shared` are the fields that are constants."""
        every = types.type_of_a_schema(signature.schema.instance).fields or {}
        for name, constant in shared.items():
            if not types.fits(given := types.type_of_a_hint(type(constant)), every[name]):
                raise SetupError(
                    f"{name!r} takes {every[name]}, but the parameter {constant!r:.60} is {given}"
                )
        required = without_fields(signature, shared).schema.instance.get("required", ())
        if signature.takes == "text":  # Its objects have several forms, each of which has the text.
            required = [] if "text" in shared else ["text"]
        names = self._names_in(inputs)
        if isinstance(inputs, Reference):
            if shared and len(required) == 1 and self._type_at(inputs.paths[0]).kind != "object":
                return self._expect(inputs, every[required[0]], repr(required[0]))
            self._expect(inputs, Type("object", fields={name: every[name] for name in required}), "it")
            names = names or required
        for name in names:
            if name not in every:
                raise SetupError(
                    f"it takes no {name!r}; {hint(name, [*every, *schemas_of(signature)], 'inputs')}"
                )
            if name in shared:
                raise SetupError(f"{name!r} is both an input and a parameter")
            if isinstance(inputs, dict):
                self._expect(inputs[name], every[name], repr(name))
        if missing := [name for name in required if name not in names]:
            raise SetupError(f"nothing gives it {missing[0]!r}; it takes: {', '.join(every)}")
        return None

    def _expect_a_setting(self, reference: Reference, wanted: Type, name: str) -> None:
        """A value that is declared as a number may prove whole, and a model reads a list from text too."""
        kinds = {self._type_at(path).kind for path in reference.paths}
        if wanted.kind == "integer" and "number" in kinds:
            wanted = Type("number")
        self._expect(reference, ANY if wanted.kind == "list" and "text" in kinds else wanted, repr(name))

    def _expect(self, reference: Reference, wanted: Type, what: str) -> None:
        for path in reference.paths:
            if path.root in self._untyped and not path.fields and wanted != ANY:
                self.types[path.root] = Type(wanted.kind)  # An untyped input takes its first reader's type.
                self._untyped.remove(path.root)
            if not types.fits(given := self._type_at(path), wanted):
                advice = "; `each` runs a step on every item" * bool(
                    given.item and types.fits(given.item, wanted)
                )
                refusal = SetupError(f"{what} takes {wanted}, but {path} is {given}{advice}")
                raise about_raw_input(refusal, given.kind in _RAW_KINDS)

    def _check_condition(self, condition: Condition) -> None:
        given, kinds = self._type_at(condition.path), _TYPES_OF_CONSTANTS.get(type(condition.constant))
        if kinds and given.kind not in ("any", *kinds):
            raise SetupError(
                f"`when` compares {condition.path}, which is {given}, with {condition.constant!r}"
            )

    def _type_at(self, path: Path) -> Type:
        with naming(str(path)):
            return self.types[path.root].within(path.fields)


def _other_task(wiring: Wiring, description: Description) -> str:
    """Returns advice if the model could take the step's inputs under another of its tasks."""
    names = wiring.inputs.keys() if isinstance(wiring.inputs, dict) else None
    for each in description.signatures[1:]:
        if each.takes == "object" and names == each.schema.instance.get("properties", {}).keys():
            return f"; with `task: {each.name}` it takes these"
    return ""


def _field(reference: Reference, name: str) -> Reference:
    return Reference(tuple(Path(path.root, (*path.fields, name)) for path in reference.paths))


def _outputs_named(node: Node, gives: Type) -> dict[str, str]:
    names = node.output_names
    own = {name.removesuffix(":0"): name for name in gives.fields or ()}
    if all(name.removesuffix(":0") in own for name in names):
        return {name: own[name.removesuffix(":0")] for name in names}
    if node.may_rename and len(names) == len(own) and own.keys().isdisjoint(names):
        return dict(zip(names, own.values(), strict=True))
    raise SetupError(f"its outputs are {', '.join(own.values())}, and not {', '.join(names)}")
