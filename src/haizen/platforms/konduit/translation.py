"""Translates Konduit's steps, each of which takes the columns of the one before, into a pipeline."""

import os
from pathlib import Path
from typing import Any

from haizen.artifacts.kinds import is_a_path
from haizen.core import strict
from haizen.core.errors import SetupError
from haizen.core.predictor import Launch
from haizen.platforms.konduit.common import CONFIG_KEY, DEFAULT
from haizen.platforms.konduit.config import ModelStep, PythonStep, Serving, VariableType, serving_in, step_in
from haizen.runtime.pipelines.graph import Graph, Input, Node, Step, TypeName, naming
from haizen.runtime.pipelines.references import quoted
from haizen.runtime.pipelines.scripts import compile_script
from haizen.runtime.python.prepare import packages_beside

_TYPES: dict[VariableType, TypeName] = {
    "STR": "text", "FILE": "text", "INT": "integer", "FLOAT": "number", "BOOL": "boolean", "NDARRAY": "array",
    "LIST": "list", "DICT": "object",
}  # fmt: skip
_SECTIONS = ("serving", "steps", "client")

Columns = dict[str, str]  # Maps a column's name to the pipeline reference that gives it.


def read_konduit(value: dict[str, Any], file: Path) -> Graph:
    if "pipeline" in value:
        raise SetupError("this is the configuration of Konduit 0.1 or later; haizen reads the YAML of 2019")
    for key in value.keys() - set(_SECTIONS):
        raise SetupError(
            f"there is no key {str(key)[:60]!r}; {strict.hint(str(key), _SECTIONS, 'keys')}"
        ).at_key(key)
    with naming("serving", "serving"):
        serving = serving_in(value)
    if not isinstance(value.get("steps"), dict) or not value["steps"]:
        raise SetupError("it needs `steps:`, with each step's name under it")
    steps: dict[str, PythonStep | ModelStep] = {}
    for name, given in value["steps"].items():
        with naming(f"step {name!r}", "steps", name):
            steps[name.replace('"', "'")] = step_in(given)

    inputs = _inputs_of(next(iter(steps.values())))
    columns, nodes = {name: quoted(name) for name in inputs}, []
    for (name, step), following in zip(steps.items(), [*list(steps.values())[1:], None], strict=True):
        name = f"{name}-step" if name in inputs else name
        with naming(f"step {name!r}", "steps", name):
            if isinstance(step, PythonStep):
                nodes.append(_script(name, step, columns, file.parent))
                columns = {each: quoted(name, each) for each in step.python_outputs}
            else:
                nodes.append(_model(name, step, columns, _variables_of(following), file.parent))
                columns = {each: quoted(name, each) for each in nodes[-1].output_names} or {
                    DEFAULT: quoted(name)
                }
    last = list(steps.values())[-1]
    outputs = columns if isinstance(last, PythonStep) or nodes[-1].output_names else columns[DEFAULT]
    about = {CONFIG_KEY: _as_its_server_told_it(serving, list(steps.values()))}
    return Graph(origin=file.name, inputs=inputs, nodes=tuple(nodes), outputs=outputs, about=about)


def _inputs_of(step: PythonStep | ModelStep) -> dict[str, Input]:
    if isinstance(step, ModelStep):
        return dict.fromkeys(step.input_names or (DEFAULT,), Input())
    inputs = {name: Input(_TYPES[kind]) for name, kind in step.python_inputs.items()}
    return inputs or {DEFAULT: Input(default=None)}


def _variables_of(step: PythonStep | ModelStep | None) -> tuple[str, ...]:
    return tuple(step.python_inputs) if isinstance(step, PythonStep) else ()


def _matched(names: list[str], columns: Columns) -> Columns:
    """Matches columns to names as Konduit does: by name if all are there, and otherwise by position."""
    if set(names) <= columns.keys():
        return {name: columns[name] for name in names}
    if len(names) != len(columns) or any(
        name in columns and list(columns)[n] != name for n, name in enumerate(names)
    ):
        raise SetupError(f"it takes {', '.join(names)}, but the step before it gives {', '.join(columns)}")
    return dict(zip(names, columns.values(), strict=True))


def _found(given: str, folder: Path) -> str:
    """Finds a path beside the YAML file, as in a snapshot, or else in the working folder as Konduit does."""
    if not is_a_path(given):
        return given
    paths = [os.path.abspath(base / os.path.expanduser(given)) for base in (folder, Path.cwd())]  # noqa: PTH100, PTH111
    return next(filter(os.path.exists, paths), paths[0])


def _script(name: str, step: PythonStep, columns: Columns, folder: Path) -> Node:
    if bool(step.python_code) == bool(step.python_code_path):
        raise SetupError("it needs either python_code or python_code_path")
    if not step.python_outputs:
        raise SetupError("it needs python_outputs")
    for key in ("extra_inputs", "return_all_inputs"):
        if getattr(step, key):
            raise SetupError(f"{key} is not supported; list each variable in python_inputs or python_outputs")
    settings = {
        "file": str(folder / f"<{name}>".replace(os.sep, "-")),
        "code": step.python_code or None,
        "inputs": {variable: _TYPES[kind] for variable, kind in step.python_inputs.items()},
        "outputs": {variable: _TYPES[kind] for variable, kind in step.python_outputs.items()},
    }
    source = _found(step.python_code_path, folder) if step.python_code_path else ""
    wired = Step(source=source, inputs=_matched(list(step.python_inputs), columns))
    paths = tuple(_found(each, folder) for each in step.python_path.split(os.pathsep) if each)
    return Node(name=name, step=wired, prepare="konduit-script", settings=settings, import_paths=paths)


def prepare_script(node: Node, scratch: Path) -> Launch:
    arguments = node.settings | ({"file": node.step.source} if node.step.source else {})
    arguments["python_path"] = list(node.import_paths)
    file, code = Path(arguments["file"]), arguments["code"]
    compile_script(code.encode() if code else file.read_bytes(), str(file))
    return Launch("konduit-script", arguments, is_user_code=True, packages=packages_beside(file))


def _model(name: str, step: ModelStep, columns: Columns, variables: tuple[str, ...], folder: Path) -> Node:
    """Builds a model step's node. `variables` are the inputs of the Python step that follows it, if any."""
    source, is_of_rows = _found(step.model_loading_path, folder), step.type == "PMML"
    # In these formats a name selects a node, even an inner one. In the others it is only a label.
    names_are_nodes = step.type in ("TENSORFLOW", "ONNX")
    inputs: str | Columns = columns
    if len(step.input_names) > 1 or (step.input_names and names_are_nodes):
        inputs = _matched(list(step.input_names), columns)
    elif step.input_names and step.input_names[0] in columns and not is_of_rows:
        inputs = columns[step.input_names[0]]
    elif len(columns) == 1:
        inputs = next(iter(columns.values()))
    return Node(
        name=name,
        step=Step(source=source, inputs=inputs),
        output_names=() if is_of_rows else step.output_names or variables,
        may_rename=not (step.output_names and names_are_nodes),
    )


def _as_its_server_told_it(serving: Serving, steps: list[PythonStep | ModelStep]) -> dict[str, Any]:
    """Returns the reply to GET /config as Konduit's clients read it, without the code and the paths."""
    told = [
        {"@type": "PythonStep", "inputNames": [each.input_name], "outputNames": [each.input_name]}
        if isinstance(each, PythonStep)
        else {
            "@type": "ModelStep",
            "inputNames": list(each.input_names or [DEFAULT]),
            "outputNames": list(each.output_names or [DEFAULT]),
        }
        for each in steps
    ]
    is_of_json = serving.input_data_format == "JSON"
    formats = {
        "inputDataFormat": serving.input_data_format,
        "outputDataFormat": serving.output_data_format or ("JSON" if is_of_json else "NUMPY"),
        "predictionType": serving.prediction_type.upper(),
    }
    return {"steps": told, "servingConfig": formats}
