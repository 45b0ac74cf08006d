"""What is known of a value before any request, and whether one step can take what another gives."""

import collections.abc
import dataclasses
import inspect
import typing
from typing import Any

import msgspec
from msgspec import Struct

from haizen.core.errors import SetupError
from haizen.core.predictor import Description
from haizen.core.strict import hint
from haizen.core.task_schema import VECTOR, Schema
from haizen.core.tensors import TensorSpec
from haizen.runtime.pipelines.graph import TypeName
from haizen.runtime.pipelines.references import EVERY, is_a_position
from haizen.runtime.python.hints import takes_of, without_wrappers

TYPES_KEY = "types"  # This key of a description's schemas holds the Ports of a function or a script.
_MAX_DEPTH = 6  # The depth is limited because a type may contain itself.


class Type(Struct, frozen=True, omit_defaults=True):
    kind: TypeName = "any"
    item: "Type | None" = None  # The type of a list's items.
    fields: "dict[str, Type] | None" = None  # An object's fields, if all of them are known.
    tensor: TensorSpec | None = None  # An array's dtype and shape.

    def __str__(self) -> str:
        if self.tensor:
            dtype = "string" if self.tensor.dtype == "object" else self.tensor.dtype
            return f"an array ({dtype} {self.tensor.shape_text})"
        if self.item and self.item != ANY:
            return f"a list, each {self.item}"
        if self.fields:
            return f"an object with {', '.join(self.fields)}"
        article = "" if self.kind in ("text", "bytes") else "an " if self.kind[0] in "aio" else "a "
        return "any value" if self.kind == "any" else article + self.kind

    def within(self, fields: tuple[str, ...]) -> "Type":
        if not fields or self.kind == "any":
            return self
        field, rest = fields[0], fields[1:]
        if self.kind in ("list", "array") and (field == EVERY or is_a_position(field)):
            item = (self.item or ANY).within(rest)
            return list_of(item) if field == EVERY else item
        if self.fields is not None and field not in self.fields:
            raise SetupError(f"there is no field {field!r}; {hint(field, self.fields, 'fields')}")
        if self.fields is None and self.kind not in ("object", "image", "array"):
            advice = f"; write 0.{field} for the first item's, or *.{field} for all" * (self.kind == "list")
            raise SetupError(f"{self} has no field {field!r}{advice}")
        return (self.fields[field] if self.fields else ANY).within(rest)


ANY, _TEXT = Type(), Type("text")


def list_of(item: Type) -> Type:
    return Type("list", item=item)


class Ports(Struct, frozen=True):
    takes: dict[str, Type]
    required: tuple[str, ...]
    gives: Type


_TAKES: dict[str, TypeName] = {"image": "image", "text": "text", "bytes": "bytes", "array": "array"}
# The pairs of different kinds (given, wanted) that are converted automatically between steps.
_CONVERTED = {
    ("integer", "number"), ("list", "array"), ("array", "list"), ("image", "bytes"), ("bytes", "image"),
    ("image", "array"), ("array", "image"), ("number", "array"), ("integer", "array"), ("boolean", "array"),
}  # fmt: skip
_KINDS: dict[Any, TypeName] = {bool: "boolean", int: "integer", float: "number"}


def ports_of(description: Description) -> Ports | None:
    """Returns a step's named inputs and its output type, or None if it takes a single unnamed value."""
    signature = description.signatures[0]
    if TYPES_KEY in description.schemas:
        return msgspec.convert(description.schemas[TYPES_KEY], Ports)
    if signature.takes == "arguments":
        takes = {each.name: Type(_TAKES.get(each.takes, "any")) for each in signature.parameters}
        return Ports(takes, tuple(description.schemas.get("required", ())), answer_of(description))
    if signature.takes == "tensors":
        takes = {spec.name: _array(spec, signature.has_loose_shapes) for spec in signature.inputs}
        required = tuple(spec.name for spec in signature.inputs if not spec.is_optional)
        return Ports(takes, required, answer_of(description))
    return None


def input_of(description: Description) -> Type:
    return Type(_TAKES.get(description.signatures[0].takes, "any"))


def answer_of(description: Description) -> Type:
    signature = description.signatures[0]
    if signature.gives == "tensors":
        return Type("object", fields={spec.name: _array(spec) for spec in signature.outputs})
    if signature.gives == "classes":  # A label may spell a number, so a step may take it as one.
        return list_of(
            Type("object", fields={"label": ANY, "index": Type("integer"), "score": Type("number")})
        )
    if signature.schema.picture == "always":
        return Type("image")
    return Type("array") if signature.schema.answer == VECTOR else type_of_a_schema(signature.schema.answer)


def type_of_a_schema(schema: Schema) -> Type:
    kind = schema.get("type")
    if kind == "array":
        return list_of(type_of_a_schema(schema.get("items", {})))
    if kind == "object":
        fields = {name: type_of_a_schema(each) for name, each in schema.get("properties", {}).items()}
        return Type("object", fields=fields or None)
    return _TEXT if kind == "string" else Type(kind) if kind in ("number", "integer", "boolean") else ANY


def _array(spec: TensorSpec, has_any_shape: bool = False) -> Type:
    return Type("array", tensor=dataclasses.replace(spec, shape=None) if has_any_shape else spec)


def type_of_a_hint(annotation: Any, depth: int = 0) -> Type:
    core = without_wrappers(annotation)
    origin, arguments = typing.get_origin(core) or core, typing.get_args(core)
    if core is Any or depth > _MAX_DEPTH:
        return ANY
    if (takes := takes_of(core)) in _TAKES:
        return Type(_TAKES[takes])
    if not inspect.isclass(origin):
        return ANY
    if origin in _KINDS:
        return Type(_KINDS[origin])
    if origin in (list, tuple, collections.abc.Sequence):
        is_uniform = len(arguments) == 1 or arguments[1:] == (Ellipsis,)
        return list_of(type_of_a_hint(arguments[0], depth + 1) if is_uniform else ANY)
    if typing.is_typeddict(origin):  # A dataclass may have properties too, so its fields are left open.
        hints = typing.get_type_hints(origin)
        return Type("object", fields={name: type_of_a_hint(each, depth + 1) for name, each in hints.items()})
    return Type("object") if takes == "object" else ANY


def fits(given: Type, wanted: Type) -> bool:
    """Returns False only if no value of the given type could be used as the wanted type."""
    if "any" in (given.kind, wanted.kind):
        return True
    if wanted.tensor and wanted.tensor.dtype == "object":
        return given.kind != "object"
    if given.kind != wanted.kind:
        tensor = given.tensor or wanted.tensor
        # An array is an image only if it holds uint8 RGB pixels.
        if "image" in (given.kind, wanted.kind) and tensor:
            return tensor.dtype == "uint8" and _shapes_fit(tensor.shape, (None, None, 3))
        return (given.kind, wanted.kind) in _CONVERTED
    if given.item and wanted.item:
        return fits(given.item, wanted.item)
    if given.fields and wanted.fields:
        return all(
            fits(given.fields[name], each) for name, each in wanted.fields.items() if name in given.fields
        )
    if given.tensor and wanted.tensor:
        return given.tensor.dtype != "object" and _shapes_fit(given.tensor.shape, wanted.tensor.shape)
    return True


def _shapes_fit(one: tuple[int | None, ...] | None, other: tuple[int | None, ...] | None) -> bool:
    if one is None or other is None:
        return True
    return len(one) == len(other) and all(None in (a, b) or a == b for a, b in zip(one, other, strict=True))
