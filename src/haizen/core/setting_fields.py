"""Declare a setting once. Its flag, its place in the JSON Schema and its reference entry follow from that."""

import inspect
import typing
from collections.abc import Callable
from typing import Any, NamedTuple

from msgspec import Meta, Struct, structs


class Setting(NamedTuple):
    key: str
    type: Any  # The annotated type, which carries the bounds.
    default: Any
    help: str
    group: str
    flag: str  # The flag and any other spellings of it, separated by spaces.
    metavar: str | None
    default_text: str  # What applies when the setting is left out.
    affects_bundle: bool
    names_a_file: bool

    @property
    def description(self) -> str:
        return _described(self.help, self.default_text)


def _described(help: str, default_text: str) -> str:
    return f"{help} (default: {default_text})" if default_text else help


def setting(
    help: str,
    group: str = "",
    metavar: str | None = None,
    *,
    default_text: str = "",
    flag: str = "",
    affects_bundle: bool = False,
    names_a_file: bool = False,
) -> Meta:
    """Declares a setting. The result goes last in the `Annotated` type of a Struct's field.

    `group` is the heading in --help and in the reference, and a setting with no group has no flag. `flag`
    defaults to the key with hyphens. A setting that `affects_bundle` is part of the build cache's key.
    """
    details = (help, group, flag, metavar, default_text, affects_bundle, names_a_file)
    return Meta(description=_described(help, default_text), extra={"setting": details})


def settings_in(kind: type[Struct]) -> dict[str, Setting]:
    """Returns the fields that are declared with `setting`, by key."""
    found = {}
    for field in structs.fields(kind):
        last = (typing.get_args(field.type) or (None,))[-1]
        if isinstance(last, Meta) and last.extra:
            help, group, flag, metavar, default_text, *rest = last.extra["setting"]
            default = field.default_factory() if callable(field.default_factory) else field.default
            if not default_text and type(default) in (int, float):
                default_text = f"{default:g}"
            flag = flag or (group and f"--{field.name.replace('_', '-')}")
            found[field.name] = Setting(
                field.name, field.type, default, help, group, flag, metavar, default_text, *rest
            )
    return found


def with_keywords_of(function: Callable[..., object], kind: type[Struct]) -> inspect.Signature:
    """Returns the function's signature, with each setting of `kind` in place of its `**settings`."""
    signature = inspect.signature(function)
    *own, _ = signature.parameters.values()
    keywords = [
        inspect.Parameter(key, inspect.Parameter.KEYWORD_ONLY, default=each.default)
        for key, each in settings_in(kind).items()
        if key not in signature.parameters
    ]
    return signature.replace(parameters=own + keywords)
