"""What a type hint asks for, and its JSON Schema."""

import dataclasses
import inspect
import sys
import types
import typing
from collections.abc import Iterator, Mapping
from typing import Annotated, Any

import msgspec
import numpy as np

Schema = dict[str, Any]

_BASE64: Schema = {"type": "string", "contentEncoding": "base64"}


def schema_of(hint: Any, reference: str, components: Schema) -> Schema:
    """Returns the hint's JSON Schema, and adds the named types in it to `components`.

    `reference` is the template of a `$ref` to a component, and contains `{name}`.
    """
    if uses_pydantic(hint):
        pydantic, template = sys.modules["pydantic"], reference.format(name="{model}")
        if hasattr(pydantic, "TypeAdapter"):
            schema: Schema = pydantic.TypeAdapter(hint).json_schema(ref_template=template)
        else:
            schema = pydantic.schema_of(hint, ref_template=template)
        named = schema.pop("$defs", None) or schema.pop("definitions", {})
    else:
        (schema,), named = msgspec.json.schema_components(
            [hint], schema_hook=_describe, ref_template=reference
        )
    components.update({reference.format(name=name).rpartition("/")[2]: each for name, each in named.items()})
    return schema


def without_wrappers(hint: Any) -> Any:
    """Returns the hint without `Annotated` and `| None`."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is Annotated:
        return without_wrappers(arguments[0])
    others = [argument for argument in arguments if argument is not types.NoneType]
    return (
        without_wrappers(others[0])
        if origin in (typing.Union, types.UnionType) and len(others) == 1
        else hint
    )


def takes_of(hint: Any) -> Any:
    if hint is str:
        return "text"
    if hint in (bytes, bytearray):
        return "bytes"
    if is_a(hint, "PIL.Image", "Image"):
        return "image"
    if is_a(hint, "numpy", "ndarray") or is_a(hint, "torch", "Tensor"):
        return "array"
    has_fields = dataclasses.is_dataclass(hint) or is_a(hint, "pydantic", "BaseModel")
    origin = typing.get_origin(hint) or hint
    is_mapping = inspect.isclass(origin) and issubclass(origin, Mapping | msgspec.Struct)
    return "object" if hint is Any or has_fields or is_mapping else "value"


def is_a(hint: Any, module: str, name: str) -> bool:
    origin = typing.get_origin(hint) or hint
    # NumPy's NDArray may be a `type` alias, whose value is the real hint.
    origin = typing.get_origin(getattr(origin, "__value__", None)) or origin
    return (
        sys.modules.get(module) is not None
        and inspect.isclass(origin)
        and issubclass(origin, getattr(sys.modules[module], name))
    )


def _parts(hint: Any, seen: dict[int, Any]) -> Iterator[Any]:
    if id(hint) not in seen:
        # The hint is kept alive, because one that was resolved from a string could be freed and its id
        # reused.
        seen[id(hint)] = hint
        yield hint
        is_record = inspect.isclass(hint) and dataclasses.is_dataclass(hint)
        inner = (
            typing.get_type_hints(hint, include_extras=True).values() if is_record else typing.get_args(hint)
        )
        for each in inner:
            yield from _parts(each, seen)


def uses_pydantic(hint: Any) -> bool:
    return "pydantic" in sys.modules and any(
        is_a(part, "pydantic", "BaseModel")
        or (part if inspect.isclass(part) else type(part)).__module__.startswith(
            ("pydantic", "annotated_types")
        )
        for part in _parts(hint, {})
    )


def holds_images(hint: Any) -> bool:
    return "PIL.Image" in sys.modules and any(is_a(part, "PIL.Image", "Image") for part in _parts(hint, {}))


def _describe(hint: Any) -> Schema:
    takes = takes_of(hint)
    if takes == "image":
        return _BASE64 | {"contentMediaType": "image/png"}
    if takes == "array":
        return {"type": "array", "items": {}}
    raise NotImplementedError


def dtype_in(hint: Any) -> str | None:
    kinds = (part for part in _parts(hint, {}) if inspect.isclass(part) and part in np.sctypeDict.values())
    return next((np.dtype(kind).name for kind in kinds), None)
