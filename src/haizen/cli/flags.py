"""Make a flag from a setting's declaration, and read the values that flags take."""

import argparse
import math
from collections.abc import Callable, Iterable
from typing import Any

from msgspec import inspect

from haizen.core.setting_fields import Setting

Parse = Callable[[str], Any]


def number(
    kind: type[int] | type[float], low: float, high: float = math.inf, excluded: tuple[float | None, ...] = ()
) -> Callable[[str], float]:
    """Returns a parser of numbers from `low` to `high`. A bound that is in `excluded` is itself refused."""

    def parse(text: str) -> float:
        try:
            if low <= kind(text) <= high and math.isfinite(kind(text)) and kind(text) not in excluded:
                return kind(text)
        except (ValueError, OverflowError):
            pass
        raise argparse.ArgumentTypeError(f"expected {_span(kind, low, high, excluded)}; got {text!r}")

    return parse


def _span(kind: type, low: float, high: float, excluded: tuple[float | None, ...]) -> str:
    words = ["a whole number" if kind is int else "a number"]
    if low > -math.inf:
        words.append(f"above {low:g}" if low in excluded else f"from {low:g}")
    if high < math.inf:
        words.append(f"{'to under' if high in excluded else 'up to' if low in excluded else 'to'} {high:g}")
    return " ".join(words)


def percent(text: str) -> float:
    return number(float, 0, 100)(text.removesuffix("%"))


def pair(text: str, form: str = "NAME=VALUE") -> tuple[str, str]:
    name, separator, value = text.partition("=")
    if not separator or not name:
        raise argparse.ArgumentTypeError(f"expected {form}; got {text!r}")
    return name, value


def group_named(parser: argparse.ArgumentParser, title: str) -> argparse._ArgumentGroup:
    existing = (group for group in parser._action_groups if group.title == title)
    return next(existing, None) or parser.add_argument_group(title)


def add_flags(parser: argparse.ArgumentParser, settings: Iterable[Setting]) -> None:
    for each in settings:
        add_flag(group_named(parser, each.group), each)


def add_flag(group: argparse._ActionsContainer, setting: Setting, **overrides: Any) -> None:
    """Adds the setting's flag, whose value is stored under its key. A mapping arrives as a list of pairs."""
    kind = forms_of(setting)[0]
    options: dict[str, Any] = {"dest": setting.key, "default": setting.default, "help": setting.description}
    if isinstance(kind, inspect.BoolType):
        options["action"] = argparse.BooleanOptionalAction if setting.default is None else "store_true"
    elif isinstance(kind, inspect.LiteralType):
        options["choices"] = kind.values
    else:
        options |= {"type": _parser_of(kind, setting.metavar), "metavar": setting.metavar}
        options |= {"action": "append", "default": []} if isinstance(kind, inspect.DictType) else {}
    group.add_argument(*setting.flag.split(), **options | overrides)


def forms_of(setting: Setting) -> list[inspect.Type]:
    """Returns the types other than None that the setting may have. Its flag takes the first of them."""
    kind = inspect.type_info(setting.type)
    kind = kind.type if isinstance(kind, inspect.Metadata) else kind
    kinds = kind.types if isinstance(kind, inspect.UnionType) else [kind]
    return [each for each in kinds if not isinstance(each, inspect.NoneType)]


def span_of(kind: inspect.IntType | inspect.FloatType) -> str:
    return _span(*_bounds(kind))


def _bounds(kind: inspect.IntType | inspect.FloatType) -> tuple[Any, float, float, tuple[float | None, ...]]:
    low = next(each for each in (kind.ge, kind.gt, -math.inf) if each is not None)
    high = next(each for each in (kind.le, kind.lt, math.inf) if each is not None)
    return int if isinstance(kind, inspect.IntType) else float, low, high, (kind.gt, kind.lt)


def _parser_of(kind: inspect.Type, metavar: str | None) -> Parse:
    match kind:
        case inspect.IntType() | inspect.FloatType():
            parse = number(*_bounds(kind))
            return (lambda text: parse(text.removesuffix("%"))) if metavar == "PERCENT" else parse
        case inspect.VarTupleType():
            item = _parser_of(kind.item_type, None)
            return lambda text: tuple(map(item, text.split(",")))
        case inspect.TupleType():
            return _fixed_tuple([_parser_of(each, None) for each in kind.item_types], metavar)
        case inspect.DictType(value_type=inspect.StrType()):
            return pair
        case inspect.DictType():
            return _named_amount(_parser_of(kind.value_type, None), metavar)
    return str


def _fixed_tuple(items: list[Parse], example: str | None) -> Parse:
    def parse(text: str) -> tuple[Any, ...]:
        if len(words := text.split(",")) != len(items):
            raise argparse.ArgumentTypeError(f"expected {len(items)} numbers, as in {example}; got {text!r}")
        return tuple(item(word) for item, word in zip(items, words, strict=True))

    return parse


def _named_amount(amount: Parse, form: str | None) -> Parse:
    def parse(text: str) -> tuple[str, Any]:
        name, _, value = text.rpartition("=")  # The name may itself contain "=".
        if not name:
            raise argparse.ArgumentTypeError(f"expected {form}; got {text!r}")
        return name, amount(value)

    return parse
