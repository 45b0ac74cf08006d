"""A document's top level: its types, cells, functions and routines."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from haizen.core.errors import BadInput, ModelError, SetupError
from haizen.runtime.rows.pfa.avro_json import decode, encode
from haizen.runtime.rows.pfa.document import read_document
from haizen.runtime.rows.pfa.forms import calls, compile_expression
from haizen.runtime.rows.pfa.schemas import Schemas, member
from haizen.runtime.rows.pfa.scope import Budget, Frame, Program, Run, Scope, constant
from haizen.runtime.rows.pfa.types import (
    BOOLEAN,
    DOUBLE,
    INT,
    LONG,
    STRING,
    Enum,
    MapOf,
    Record,
    Type,
    accepts,
    without_null,
)
from haizen.runtime.rows.pfa.values import Failure

Kind = Literal["number", "integer", "text", "boolean", "value"]

_FIELDS = (
    "name",
    "method",
    "input",
    "output",
    "begin",
    "action",
    "end",
    "fcns",
    "cells",
    "pools",
    "randseed",
    "doc",
    "version",
    "metadata",
    "options",
)
_STORAGE_FIELDS = ("type", "init", "shared", "rollback", "source")
_KINDS: dict[Kind, Type] = {"integer": LONG, "number": DOUBLE, "text": STRING, "boolean": BOOLEAN}


class Engine:
    """Raises SetupError for a document that is wrong, or needs anything that is not supported."""

    is_stateless = True  # Whatever would carry state from one input to the next is refused.

    def __init__(self, document: dict[str, Any], default_name: str = "model") -> None:
        _check_fields(document)
        program = Program(Schemas(document), compile_expression)
        with _within("input"):
            self._input = program.schemas.parse(document["input"])
        with _within("output"):
            self._output = program.schemas.parse(document["output"])
        _add_storage(program, document)
        _add_functions(program, _section(document, "fcns"))

        scope = Scope(program)
        self._predefined: Frame = {
            scope.declare(name, type_): decode(type_, value, name)
            for name, type_, value in _predefined(document, default_name)
        }
        routines = {}
        for name in {"begin", "end"} & document.keys():
            with _within(name):
                routines[name] = scope.inner(is_sealed=True).block(document[name]).run
        self._input_slot = scope.declare("input", self._input)
        with _within("action"):
            action = scope.inner(is_sealed=True).block(document["action"])
            self._action = action.promoted(self._output, "its result, as the output type says,")
        for record in program.schemas.records():
            for name, default in record.defaults.items():
                decode(record.fields[name], default, f"the default of {record}.{name}")

        self._timeout_ms = _timeout(document, "action")
        if "begin" in routines:
            with _within("begin"):
                _run(routines["begin"], self._predefined | {0: Budget(_timeout(document, "begin"))})

    @property
    def columns(self) -> tuple[tuple[str, Kind], ...] | None:
        """The fields of the input, if that is a record."""
        if not isinstance(self._input, Record):
            return None
        return tuple((name, _kind_of(without_null(type_))) for name, type_ in self._input.fields.items())

    def score(self, datum: Any) -> Any:
        """From a JSON value to a JSON value. Raises BadInput or ModelError."""
        frame = {0: Budget(self._timeout_ms), self._input_slot: decode(self._input, datum, "input")}
        return _run(lambda frame: encode(self._output, self._action(frame)), self._predefined | frame)


def load_pfa(path: Path | str) -> Engine:
    """From a JSON or YAML file. Raises SetupError."""
    path = Path(path)
    with _within(path.name):
        return Engine(read_document(path), path.stem)


@contextlib.contextmanager
def _within(place: str) -> Iterator[None]:
    try:
        yield
    except (SetupError, BadInput, ModelError) as error:
        raise SetupError(f"{place}: {error}") from None
    except RecursionError:
        raise SetupError(f"{place}: it is nested too deeply") from None


def _run(routine: Run, frame: Frame) -> Any:
    try:
        return routine(frame)
    except Failure as failure:
        place = f" in {failure.function}" if failure.function else ""
        raise ModelError(f"the PFA document failed{place}: {failure}") from None
    except RecursionError:
        raise ModelError("the PFA document's functions call each other too deeply") from None


def _check_fields(document: dict[str, Any]) -> None:
    if (method := document.get("method", "map")) != "map":
        raise SetupError(
            f"haizen does not support PFA's method {method}; it needs map, one answer for each input"
        )
    if missing := [name for name in ("input", "output", "action") if name not in document]:
        raise SetupError(f"a PFA document needs input, output and action; this has no {missing[0]}")
    if unknown := [name for name in document if name not in _FIELDS]:
        raise SetupError(f"the top-level field {unknown[0][:60]!r} is unknown; expected {', '.join(_FIELDS)}")


def _section(document: dict[str, Any], name: str) -> dict[str, Any]:
    return dict(member(document, name, dict, "the document")) if name in document else {}


def _add_storage(program: Program, document: dict[str, Any]) -> None:
    for kind, stored in (("cell", program.cells), ("pool", program.pools)):
        for name, given in _section(document, f"{kind}s").items():
            with _within(f"the {kind} {name}"):
                type_ = program.schemas.parse(member(given, "type", object, f"a {kind}"))
                if unknown := [key for key in given if key not in _STORAGE_FIELDS]:
                    raise SetupError(f"the field {unknown[0][:60]!r} is unknown")
                if given.get("source", "embedded") != "embedded":
                    raise SetupError(
                        f"haizen does not support the source {given['source']}, which reads a file or a URL; "
                        "put the value itself in init"
                    )
                type_ = MapOf(type_) if kind == "pool" else type_
                data = given.get("init", {}) if kind == "pool" else member(given, "init", object, "a cell")
                stored[name] = constant(type_, decode(type_, data, "init"))


def _add_functions(program: Program, given: dict[str, Any]) -> None:
    for name, node in given.items():
        with _within(f"u.{name}"):
            program.functions[f"u.{name}"] = calls.declared(node, program.schemas)
    for name, node in given.items():
        with _within(f"u.{name}"):
            calls.define(program.functions[f"u.{name}"], node, Scope(program))


def _predefined(document: dict[str, Any], default_name: str) -> Iterator[tuple[str, Type, Any]]:
    yield "name", STRING, document.get("name", default_name)
    yield "instance", INT, 0
    yield "metadata", MapOf(STRING), document.get("metadata", {})
    if "version" in document:
        yield "version", INT, document["version"]


def _timeout(document: dict[str, Any], routine: str) -> int:
    options = _section(document, "options")
    name = f"timeout.{routine}" if f"timeout.{routine}" in options else "timeout"
    return int(decode(LONG, options.get(name, -1), f"the option {name}"))


def _kind_of(type_: Type) -> Kind:
    if isinstance(type_, Enum):
        return "text"
    return next((kind for kind, widest in _KINDS.items() if accepts(widest, type_)), "value")
