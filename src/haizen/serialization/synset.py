"""A file of labels: a Python or JSON literal, which is never evaluated, or one label to a line."""

import ast
import json
import re
from collections.abc import Sequence
from typing import Any

from haizen.core.errors import BadInput, one_line
from haizen.serialization.text import decode_text

_WORDNET_ID = re.compile(r"n\d{8}\s+")
_NUMBER_FIRST = re.compile(r"(?P<index>\d{1,6})(\s*[:,;=]\s*|\.?\s+)(?P<name>.+)")
_NUMBER_LAST = re.compile(r"(?P<name>.*[^\s:,;=])[\s:,;=]{1,20}(?P<index>\d{1,6})")
_MAX_LINE = 1000
MAX_BYTES = 20_000_000


def read_synset(data: bytes) -> tuple[str, ...]:
    if len(data) > MAX_BYTES:
        raise BadInput(f"it has over {MAX_BYTES:,} bytes, which is too many for a list of labels")
    text = decode_text(data).strip()
    if not text:
        raise BadInput("it is empty")
    if re.match(r"(?:#[^\r\n]*+\s+)*+(\{|\[\s*(u?['\"]|\]))", text):
        return _numbered(_literal(text))
    lines = [line.strip() for line in re.split(r"\r\n|\r|\n", text)]
    if "" in lines:
        raise BadInput(f"line {lines.index('') + 1} is empty, so the labels after it might be off by one")
    if literal := next((n for n, line in enumerate(lines, 1) if line.startswith(("{", '["', "['"))), 0):
        raise BadInput(f"line {literal} starts a map or a list, so nothing may come before it")
    if numbered := _by_their_numbers(lines):
        return numbered
    has_ids = all(map(_WORDNET_ID.match, lines))
    return tuple(line.split(None, 1)[1] if has_ids else line for line in lines)


def as_synset(labels: Sequence[str]) -> str:
    """Writes labels as the ASCII dict literal that Greengrass's samples evaluate, in any locale."""
    return "{" + ",\n ".join(f"{index}: {label!a}" for index, label in enumerate(labels)) + "}\n"


def _by_their_numbers(lines: Sequence[str]) -> tuple[str, ...] | None:
    """Reads lines such as "0 cat" or "cat,0", if they number the classes from 0.

    Lines such as "0 stars" and "2 stars" are names in full, which shows in how alike they are without their
    numbers. A few names may repeat all the same, as in ImageNet.
    """
    for pattern in (_NUMBER_FIRST, _NUMBER_LAST):
        found = [each for line in lines if len(line) < _MAX_LINE and (each := pattern.fullmatch(line))]
        names = {int(each["index"]): each["name"] for each in found}
        if len(names) == len(lines) and 0 in names and len(set(names.values())) > 0.9 * len(names):
            if pattern is _NUMBER_FIRST and list(names) != sorted(names) and list(lines) == sorted(lines):
                # torchvision's ImageFolder gives the folder "10 van" a lower class than "2 car".
                raise BadInput(
                    "its lines are numbered but in alphabetical order, as folders are, so either may be "
                    'the order of the classes; give a JSON list in that order, as in ["0 bus", "1 car"]'
                )
            # A detector's file skips the classes that were never trained.
            return tuple(names.get(index, str(index)) for index in range(max(names) + 1))
    return None


def _literal(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        pass
    try:
        return ast.literal_eval(text)
    except SyntaxError as error:
        raise BadInput(f"line {error.lineno}: {error.msg}") from None
    except (ValueError, TypeError, MemoryError, RecursionError) as error:
        raise BadInput(
            f"it must be a plain literal, and is never run as code: {one_line(error, 80)}"
        ) from None


def _numbered(value: Any) -> tuple[str, ...]:
    if isinstance(value, dict) and value and all(type(each) is int for each in value.values()):
        if len(set(value.values())) < len(value):
            raise BadInput("two of its labels have the same number")
        value = {index: label for label, index in value.items()}  # This is torchvision's class_to_idx.
    if isinstance(value, dict):
        by_number = {str(key): label for key, label in value.items()}
        if missing := [index for index in range(len(value)) if str(index) not in by_number]:
            raise BadInput(f"it must number its labels from 0, and has no {missing[0]}")
        value = [by_number[str(index)] for index in range(len(value))]
    if isinstance(value, list):  # Keras's index holds [WordNet id, label].
        value = [each[1] if isinstance(each, list) and len(each) == 2 else each for each in value]
    if not isinstance(value, list) or not value or not all(isinstance(each, str) for each in value):
        raise BadInput("expected {0: 'label', 1: ...}, a list of labels, or one label on each line")
    return tuple(value)
