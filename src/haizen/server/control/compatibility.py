"""Whether a new version takes the requests that clients send to the present one.

It goes by what each model declares. A handler that reads bodies itself, or a parameter with no type, declares
nothing, and so conflicts with nothing.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from haizen.core.columns import Column
from haizen.core.modality import modality_named
from haizen.core.predictor import Description, Parameter, Signature
from haizen.core.tensors import TensorSpec

Schema = dict[str, Any]
# It takes the old and the new description, and returns a conflict or None.
Compare = Callable[[Description, Description], str | None]

_DATA = "data"
_DEEPEST = 8  # The depth is limited because a type may refer to itself.


def another_kind(old: Description, new: Description) -> str | None:
    """Returns a conflict that would fail every request, worded to end a sentence about the new version."""
    kinds = {_kind_of(old), _kind_of(new)}
    if None in kinds or len(kinds) == 1:
        return None
    return f"takes {_what_it_takes(new)}, where clients now send {_what_it_takes(old)}"


def first_conflict(old: Description, new: Description) -> str | None:
    """Returns any conflict, even one that would fail only some forms of request."""
    return another_kind(old, new) or next(_conflicts(old, new), None)


def _kind_of(description: Description) -> str | None:
    signature = description.signatures[0]
    if signature.takes == "tensors":  # A tensor of strings may hold texts or photos.
        return None if any(each.dtype == "object" for each in signature.inputs) else _DATA
    if signature.takes == "rows":
        is_one_value = len(signature.columns) <= 1 and all(
            each.kind in ("text", "value") for each in signature.columns
        )
        return None if is_one_value else _DATA
    if signature.takes != "arguments":
        return modality_named(signature.takes).noun or None
    first = signature.parameters[0]  # A bare body is the first argument.
    if first.takes in ("image", "text"):
        return modality_named(first.takes).noun
    types = _types(description.schemas.get("parameters", {}).get(first.name, {}), description)
    return None if not types or "string" in types else _DATA


def _what_it_takes(description: Description) -> str:
    signature = description.signatures[0]
    if signature.takes != "arguments":
        return modality_named(signature.takes).noun
    kind = _kind_of(description)
    return f"JSON for its parameter {signature.parameters[0].name!r}" if kind == _DATA else str(kind)


def _conflicts(old: Description, new: Description) -> Iterator[str]:
    before, after = old.signatures[0], new.signatures[0]
    if before.takes == after.takes == "arguments":
        yield from _in_parameters(old, new)
    elif before.takes == after.takes == "rows":
        yield from _in_columns(before.columns, after.columns)
    elif before.takes == after.takes == "object":
        yield from _in_fields(before.schema.instance, after.schema.instance)
    elif before.takes == after.takes == "tensors":
        yield from _in_tensors(before, after)
        named = {each.name: each for each in new.signatures}
        for other in old.signatures[1:]:
            if other.name in named:
                yield from _in_tensors(other, named[other.name])
            else:
                yield f"has no signature {other.name!r}"
    elif {before.takes, after.takes} == {"rows", "tensors"}:
        widths = _width(before), _width(after)
        if None not in widths and widths[0] != widths[1]:
            yield f"takes rows of {widths[1]} values, and not of {widths[0]}"
        elif any(each.name for each in before.columns) and len(after.inputs) == 1:
            yield "takes a bare tensor, and not columns by name"
    elif before.takes != "request" and after.takes == "arguments":
        known = {
            *(e.name for e in before.inputs),
            *(e.name for e in before.columns),
            after.parameters[0].name,
        }
        yield from (f"needs {name!r} too" for name in new.schemas.get("required", ()) if name not in known)


def _in_names(noun: str, old: Sequence[str], new: Sequence[str], needed: set[str]) -> Iterator[str]:
    """`needed` are the names that a request could leave out before, and now cannot."""
    yield from (f"has no {noun} {name!r}" for name in old if name not in new)
    yield from (f"needs the {noun} {name!r}" for name in new if name in needed)


def _in_fields(old: Schema, new: Schema) -> Iterator[str]:
    needed = set(new.get("required", ())) - set(old.get("required", ()))
    if "properties" in old and "properties" in new:
        yield from _in_names("field", list(old["properties"]), list(new["properties"]), needed)


def _in_tensors(old: Signature, new: Signature) -> Iterator[str]:
    before, after = ({each.name: each for each in signature.inputs} for signature in (old, new))
    was_needed, is_needed = ({e.name for e in each.inputs if not e.is_optional} for each in (old, new))
    yield from _in_names("input", list(before), list(after), is_needed - was_needed)
    for name, spec in before.items():
        if name in after and (spec.dtype != after[name].dtype or not _fits(spec, after[name])):
            yield f"takes {after[name]}, and not {spec}"
    yield from _in_names("output", [e.name for e in old.outputs], [e.name for e in new.outputs], set())


def _fits(old: TensorSpec, new: TensorSpec) -> bool:
    if old.shape is None or new.shape is None:
        return True
    return new.accepts([-1 if size is None else size for size in old.shape])


def _width(signature: Signature) -> int | None:
    if signature.takes == "rows":
        return len(signature.columns) or None
    shape = signature.inputs[0].shape if len(signature.inputs) == 1 else None
    return shape[-1] if shape else None


def _in_columns(old: Sequence[Column], new: Sequence[Column]) -> Iterator[str]:
    if not old or not new:
        return
    before, after = [each.name for each in old], [each.name for each in new]
    if any(before):
        yield from _in_names("column", before, after, set(after) - set(before))
    if len(old) != len(new):
        yield f"takes rows of {len(new)} values, and not of {len(old)}"
    elif any(before) and before != after:
        yield "has its columns in another order, so a row without names would be misread"
    for position, (was, now) in enumerate(zip(old, new, strict=False)):
        kinds = {was.kind, now.kind}
        if "value" not in kinds and len(kinds) > 1 and (was.kind, now.kind) != ("integer", "number"):
            yield f"takes {now.kind} for {now.title(position)}, and not {was.kind}"
        elif now.categories and not now.takes_unseen:
            lost = (each for each in was.categories if each not in now.codes)
            yield from (f"does not take {each!r} for {now.title(position)}" for each in lost)
        if was.takes_missing and not now.takes_missing:
            yield f"takes no missing value for {now.title(position)}"


def _in_parameters(old: Description, new: Description) -> Iterator[str]:
    before, after = old.signatures[0].parameters, new.signatures[0].parameters
    needed = set(new.schemas.get("required", ())) - set(old.schemas.get("required", ()))
    yield from _in_names("parameter", [each.name for each in before], [each.name for each in after], needed)
    if before[0].name != after[0].name:
        yield f"takes a bare body as {after[0].name!r}, and not as {before[0].name!r}"
    by_name: dict[str, Parameter] = {each.name: each for each in after}
    for was in (each for each in before if each.name in by_name):
        name, now = was.name, by_name[was.name]
        if {was.takes, now.takes} == {"image", "text"}:
            nouns = [modality_named(each.takes).noun for each in (now, was)]
            yield f"takes {nouns[0]} for {name!r}, and not {nouns[1]}"
        elif now.takes != "bytes":  # A parameter of bytes takes any body.
            schemas = (each.schemas.get("parameters", {}).get(name, {}) for each in (old, new))
            yield from _in_values(name, next(schemas), next(schemas), old, new)


def _choices(schema: Schema, description: Description) -> list[Schema]:
    """Returns the members of a union, with their references resolved."""
    if reference := schema.get("$ref"):
        schema = description.schemas.get("components", {}).get(reference.rpartition("/")[2], {})
    members = schema.get("anyOf") or schema.get("oneOf")
    return [each for member in members for each in _choices(member, description)] if members else [schema]


def _types(schema: Schema, description: Description) -> set[str]:
    """Returns the JSON types that the schema allows, or an empty set if they are unknown."""
    types = [each.get("type") for each in _choices(schema, description)]
    return {each for each in types if each} if all(isinstance(each, str) for each in types) else set()


def _in_values(
    path: str, was: Schema, now: Schema, old: Description, new: Description, depth: int = 0
) -> Iterator[str]:
    before, after = _types(was, old), _types(now, new)
    if before and after and before - after - ({"integer"} if "number" in after else set()):
        yield f"takes {' or '.join(sorted(after))} for {path!r}, and not {' or '.join(sorted(before))}"
    olds, news = (
        [each for each in _choices(*pair) if each.get("type") != "null"] for pair in ((was, old), (now, new))
    )
    if depth == _DEEPEST or len(olds) != 1 or len(news) != 1:
        return
    (was,), (now,) = olds, news
    if "enum" in now:
        yield from (f"does not take {e!r} for {path!r}" for e in was.get("enum", ()) if e not in now["enum"])
    if isinstance(was.get("items"), dict) and isinstance(now.get("items"), dict):
        yield from _in_values(f"{path}[]", was["items"], now["items"], old, new, depth + 1)
    if "properties" in was and "properties" in now:
        needed = set(now.get("required", ())) - set(was.get("required", ()))
        fields, kept = was["properties"], now["properties"]
        yield from (f"{each} in {path!r}" for each in _in_names("field", list(fields), list(kept), needed))
        for name in (each for each in fields if each in kept):
            yield from _in_values(f"{path}.{name}", fields[name], kept[name], old, new, depth + 1)
