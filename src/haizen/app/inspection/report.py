"""An inspection's result, and its text."""

import textwrap
from collections.abc import Iterator
from typing import Any

from msgspec import Struct

from haizen.core.errors import MissingExtra
from haizen.core.settings import MB

_WIDTH = 110
_INDENT = " " * 16
_LABELS_SHOWN = 5


class Parameter(Struct, frozen=True):
    name: str
    meaning: str


class Inspection(Struct, frozen=True, kw_only=True):
    """This is also the output of --json. An empty field is one that the source does not show."""

    source: str = ""
    name: str = ""
    format: str
    task: str | None = None
    inputs: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()
    labels: tuple[str, ...] = ()
    preprocessing: dict[str, Any] = {}  # The task's settings, under the names that a bundle stores.
    parameters: tuple[Parameter, ...] = ()
    routes: tuple[str, ...] = ()
    download_bytes: int | None = 0  # What is not yet in haizen's cache. None means that it is not known.
    extra: str | None = None
    is_extra_installed: bool = True
    steps: tuple["Inspection", ...] = ()
    notes: tuple[str, ...] = ()


def render(found: Inspection) -> str:
    rows = [f"{found.source}, served as {found.name}", ""]
    for heading, lines in _rows(found):
        for position, line in enumerate(lines):
            first = f"{heading if position == 0 else '':<{len(_INDENT)}}"
            rows += _wrapped(line, first, _INDENT + "  ")
    notes = [line for note in found.notes for line in _wrapped(note, "", "")]
    return "\n".join([*rows, *[""] * bool(notes), *notes])


def _wrapped(text: str, first: str, others: str) -> list[str]:
    # Labels and prompts come from the model's files, so they may hold a terminal's control codes.
    text = "".join(each if each.isprintable() else " " for each in text)
    return textwrap.wrap(
        text,
        _WIDTH,
        initial_indent=first,
        subsequent_indent=others,
        break_on_hyphens=False,
        break_long_words=False,
    )


def _rows(found: Inspection) -> Iterator[tuple[str, list[str]]]:
    yield "format", [found.format]
    yield "task", [found.task] if found.task else []
    yield "inputs", list(found.inputs)
    yield "outputs", list(found.outputs)
    yield "labels", [_some_of(found.labels)] if found.labels else []
    yield "pre-processing", [_settings(found.preprocessing)] if found.preprocessing else []
    yield "parameters", [f"{each.name}: {each.meaning}" for each in found.parameters]
    yield "steps", [_step(each) for each in found.steps]
    yield "routes", list(found.routes)
    yield "download", [_size(found.download_bytes)]
    yield "needs", [_needs(found)]


def _some_of(labels: tuple[str, ...]) -> str:
    shown = "; ".join(label.partition(",")[0][:40] for label in labels[:_LABELS_SHOWN])
    return f"{len(labels):,}: {shown}{'; ...' * (len(labels) > _LABELS_SHOWN)}"


def _settings(settings: dict[str, Any]) -> str:
    def words(value: Any) -> str:
        if isinstance(value, list | tuple):
            return f"[{', '.join(map(words, value))}]"
        if isinstance(value, dict):
            return f"{{{', '.join(f'{key}: {words(each)}' for key, each in value.items())}}}"
        if isinstance(value, bool):
            return str(value).lower()
        return f"{value:g}" if isinstance(value, float) else str(value)

    return "; ".join(f"{key} {words(value)}" for key, value in settings.items())


def _step(step: Inspection) -> str:
    return f"{step.name}: {step.task + ', ' if step.task else ''}{step.format}"


def _size(count: int | None) -> str:
    if count is None:
        return "not known"
    return "nothing" if not count else f"{count / MB:,.0f} MB" if count >= MB else "under 1 MB"


def _needs(found: Inspection) -> str:
    if not found.extra:
        return "no extra"
    if found.is_extra_installed:
        return f"the {found.extra} extra, which is installed"
    return f"the {found.extra} extra, which is not installed. {MissingExtra('It', found.extra)}"
