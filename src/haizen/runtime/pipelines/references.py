"""How a step names what it reads: `faces.0.box`, `cached or fresh`, and `label.0.score >= 0.5`."""

import json
import operator
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from haizen.core.errors import ModelError, SetupError
from haizen.core.strict import hint

ITEM = "item"  # The element, in a step that has `each`.
EVERY = "*"

_PART = r'"[^"]*"|[^\s."<>=!]+'
_PATH = rf"(?:{_PART})(?:\.(?:{_PART}))*"
_CHOICE = rf"{_PATH}(?:\s+or\s+{_PATH})*"
_COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {
    "==": operator.eq, "!=": operator.ne, "<=": operator.le, ">=": operator.ge, "<": operator.lt,
    ">": operator.gt,
}  # fmt: skip
_AS_IN_JSON = {None: "null", "None": "null", "True": "true", "False": "false"}
_CONDITION = re.compile(rf"(not\s+)?({_PATH})(?:\s*({'|'.join(_COMPARISONS)})\s*(.+))?")


class Skipped:
    """The value of a step that did not run."""


class Items(list[Any]):
    """The list of results of a step with `each`. Any item may be SKIPPED."""


SKIPPED = Skipped()
Values = Mapping[str, Any]


def quoted(*parts: str) -> str:
    """A reference to names that may hold any character but a quote."""
    return ".".join(f'"{part}"' for part in parts)


@dataclass(frozen=True, slots=True)
class Path:
    root: str  # An input, a step or ITEM.
    fields: tuple[str, ...]

    @classmethod
    def of(cls, text: str) -> "Path":
        root, *fields = (part.strip('"') for part in re.findall(_PART, text))
        return cls(root, tuple(fields))

    def __str__(self) -> str:
        return ".".join((self.root, *self.fields))

    def read(self, values: Values) -> Any:
        value = values[self.root]
        return self._within(value, self.fields) if self.fields else value

    def _within(self, value: Any, fields: tuple[str, ...]) -> Any:
        for position, field in enumerate(fields):
            if value is SKIPPED:
                break
            if field == EVERY and is_a_list(value):
                kind = Items if type(value) is Items else list
                return kind(self._within(each, fields[position + 1 :]) for each in value)
            value = self._field_of(value, field)
        return value

    def _field_of(self, value: Any, field: str) -> Any:
        if isinstance(value, Mapping):
            if field in value:
                return value[field]
            fault = f"there is no field {field!r}; {hint(field, map(str, value), 'fields')}"
        elif is_a_list(value) and is_a_position(field):
            if -len(value) <= int(field) < len(value):
                return value[int(field)]
            fault = f"the list has {len(value)} items; read it in a step with `when`"
        elif field[:1] != "_" and hasattr(value, field) and not callable(getattr(value, field)):
            return getattr(value, field)
        else:
            fault = f"a {type(value).__name__} has no field {field!r}"
        raise ModelError(f"cannot read {self}: {fault}")


def is_a_list(value: Any) -> bool:
    return isinstance(value, list | tuple) or (
        getattr(value, "ndim", 0) > 0 and not hasattr(value, "columns")
    )


def is_a_position(field: str) -> bool:
    return bool(re.fullmatch(r"-?[0-9]{1,9}", field))


@dataclass(frozen=True, slots=True)
class Reference:
    """Alternative paths, of which the first that is neither skipped nor None gives the value.

    For the results of steps with `each`, the choice is made item by item.
    """

    paths: tuple[Path, ...]

    @classmethod
    def of(cls, text: str) -> "Reference":
        if not re.fullmatch(_CHOICE, text.strip()):
            raise SetupError(f"{text[:80]!r} is not a reference; write NAME, NAME.FIELD or NAME or NAME")
        return cls(tuple(map(Path.of, re.findall(_PATH, text)[::2])))

    def __str__(self) -> str:
        return " or ".join(map(str, self.paths))

    def read(self, values: Values) -> Any:
        value = self.paths[0].read(values)
        for path in self.paths[1:]:
            if value is SKIPPED or value is None:
                value = path.read(values)
            elif type(value) is Items and type(other := path.read(values)) is Items:
                if len(value) != len(other):
                    raise ModelError(
                        f"cannot read {self}: the lists have {len(value)} and {len(other)} items"
                    )
                value = Items(
                    b if a is SKIPPED or a is None else a for a, b in zip(value, other, strict=True)
                )
        return value


@dataclass(frozen=True, slots=True)
class Condition:
    path: Path
    is_negated: bool
    comparison: str
    constant: Any

    @classmethod
    def of(cls, text: str) -> "Condition":
        refusal = SetupError(
            f"{text[:80]!r} is not a condition; write NAME, not NAME, or a comparison such as "
            'NAME.score >= 0.5 or NAME.label == "cat"'
        )
        if not (found := _CONDITION.fullmatch(text.strip())):
            raise refusal
        try:
            text = _AS_IN_JSON.get(found[4], found[4])
            constant = json.loads(re.sub(r"^'([^'\"]*)'$", r'"\1"', text))
        except ValueError:
            raise refusal from None
        if isinstance(constant, list | dict):
            raise refusal
        return cls(Path.of(found[2]), bool(found[1]), found[3] or "", constant)

    def holds(self, values: Values) -> bool:
        """Evaluates the condition. A skipped value is false, and so is any comparison with it."""
        if (value := self.path.read(values)) is SKIPPED:
            return self.is_negated
        try:
            if self.comparison:
                return bool(_COMPARISONS[self.comparison](value, self.constant)) != self.is_negated
            # An array of one zero is false, and an array of several boxes is true.
            is_true = len(value) if getattr(value, "ndim", 0) and _size(value) != 1 else value
            return bool(is_true) != self.is_negated
        except (TypeError, ValueError, RuntimeError):
            raise ModelError(
                f"cannot compare {self.path}, a {type(value).__name__}, with {self.constant!r}"
            ) from None


def _size(array: Any) -> int:
    return len(array.reshape(-1)) if hasattr(array, "reshape") else -1
