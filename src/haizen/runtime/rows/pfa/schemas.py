"""Avro schemas to types. A document may use a name before the place that defines it."""

from typing import Any

from haizen.core.errors import SetupError
from haizen.runtime.rows.pfa.types import PRIMITIVES, ArrayOf, Enum, Fixed, MapOf, Record, Type, Union
from haizen.serialization.text import preview

_NAMED_KINDS = ("record", "enum", "fixed")
_ORDERS = ("ascending", "descending", "ignore")
_DATA_BESIDE_A_TYPE = ("init", "value", "default")


def member(holder: Any, key: str, kind: type, of: str) -> Any:
    """A required member of a JSON object, of the given Python type."""
    if not isinstance(holder, dict) or key not in holder:
        raise SetupError(f"{of} needs {key!r}, but is {preview(holder)}")
    if not isinstance(holder[key], kind):
        expected = {dict: "an object", list: "a list", str: "a string", int: "an integer", bool: "a boolean"}
        raise SetupError(f"{key!r} of {of} must be {expected[kind]}, not {preview(holder[key])}")
    return holder[key]


class Schemas:
    def __init__(self, document: dict[str, Any]) -> None:
        self._definitions: dict[str, dict[str, Any]] = {}
        self._types = dict(PRIMITIVES)
        self._find_definitions({key: part for key, part in document.items() if key != "metadata"}, "")

    def records(self) -> list[Record]:
        return [each for each in self._types.values() if isinstance(each, Record)]

    def parse(self, schema: Any, namespace: str = "") -> Type:
        if isinstance(schema, str):
            return self._named(
                f"{namespace}.{schema}" if f"{namespace}.{schema}" in self._definitions else schema
            )
        if isinstance(schema, list):
            branches = tuple(self.parse(each, namespace) for each in schema)
            tags = {each.tag for each in branches if not isinstance(each, Union)}
            if not branches or len(tags) != len(branches):
                raise SetupError(f"the union {Union(branches)} is empty, repeats a type or holds a union")
            return Union(branches)
        if schema is None:
            raise SetupError('a type is null; the type of that name is written "null", in quotes')
        kind = member(schema, "type", object, "a type")
        if kind == "array":
            return ArrayOf(self.parse(member(schema, "items", object, "an array type"), namespace))
        if kind == "map":
            return MapOf(self.parse(member(schema, "values", object, "a map type"), namespace))
        return (
            self._named(self._define(schema, namespace))
            if kind in _NAMED_KINDS
            else self.parse(kind, namespace)
        )

    def _find_definitions(self, part: Any, namespace: str) -> None:
        if isinstance(part, dict):
            if part.get("type") in _NAMED_KINDS and isinstance(part.get("name"), str):
                namespace = self._define(part, namespace).rpartition(".")[0]
            part = [
                each for key, each in part.items() if "type" not in part or key not in _DATA_BESIDE_A_TYPE
            ]
        for each in part if isinstance(part, list) else ():
            self._find_definitions(each, namespace)

    def _define(self, schema: dict[str, Any], namespace: str) -> str:
        name: str = member(schema, "name", str, f"a type of the kind {schema['type']}")
        namespace = schema.get("namespace", namespace)
        name = f"{namespace}.{name}" if namespace and "." not in name else name
        if name in PRIMITIVES or self._definitions.setdefault(name, schema) != schema:
            raise SetupError(f"the type {name} is defined twice")
        return name

    def _named(self, name: str) -> Type:
        if name in self._types:
            return self._types[name]
        if (schema := self._definitions.get(name)) is None:
            raise SetupError(f"the type {name[:80]!r} is not defined")
        if schema["type"] == "record":
            # The record is registered first, since its fields may refer to it.
            self._types[name] = record = Record(name)
            self._add_fields(record, member(schema, "fields", list, f"the record {name}"))
        elif schema["type"] == "enum":
            symbols = member(schema, "symbols", list, f"the enum {name}")
            if len({each for each in symbols if isinstance(each, str)}) != len(symbols):
                raise SetupError(f"the symbols of the enum {name} must be distinct strings")
            self._types[name] = Enum(name, tuple(symbols))
        else:
            self._types[name] = Fixed(name, member(schema, "size", int, f"the fixed type {name}"))
        return self._types[name]

    def _add_fields(self, record: Record, fields: list[Any]) -> None:
        for field in fields:
            name = member(field, "name", str, f"a field of {record}")
            if name in record.fields:
                raise SetupError(f"the record {record} has two fields named {name!r}")
            schema = member(field, "type", object, f"the field {name!r} of {record}")
            record.fields[name] = self.parse(schema, record.name.rpartition(".")[0])
            record.orders[name] = field.get("order", _ORDERS[0])
            if record.orders[name] not in _ORDERS:
                raise SetupError(f"the order of the field {name!r} must be one of {', '.join(_ORDERS)}")
            if "default" in field:
                record.defaults[name] = field["default"]
