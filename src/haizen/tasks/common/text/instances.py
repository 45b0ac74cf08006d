"""Check the fields of an instance that holds several texts."""

from collections.abc import Mapping
from typing import Any

from haizen.core.errors import BadInput, TooLarge
from haizen.core.settings import MAX_PAIRS
from haizen.core.strict import hint
from haizen.core.task_schema import STRING, array_of
from haizen.modalities.text.modality import checked_text
from haizen.serialization.text import preview

TEXTS = array_of(STRING) | {"minItems": 1, "maxItems": MAX_PAIRS}


def check_fields(instance: Mapping[str, Any], *names: str) -> None:
    if unknown := instance.keys() - set(names):
        name = min(map(str, unknown))
        raise BadInput(f"the instance has the field {preview(name)}; {hint(name, names, 'fields')}")
    if missing := [name for name in names if name not in instance]:
        raise BadInput(f"the instance needs {' and '.join(map(repr, missing))}")


def text_in(value: Any, name: str, may_be_empty: bool = False) -> str:
    if not isinstance(value, str):
        raise BadInput(f"{name} must be a string; got {preview(value)}")
    return checked_text(value, name, may_be_empty)


def texts_in(value: Any, name: str, may_be_empty: bool = False) -> list[str]:
    """Returns a list of at least one text. `may_be_empty` applies to each text."""
    if not isinstance(value, list | tuple) or not value:
        raise BadInput(f"{name} must be a list of at least one string; got {preview(value)}")
    if len(value) > MAX_PAIRS:
        raise TooLarge(f"there are {len(value):,} {name}; the limit is {MAX_PAIRS:,}")
    return [text_in(each, f"{name}[{position}]", may_be_empty) for position, each in enumerate(value)]
