"""synset.txt: a classifier's labels, as a Python or JSON literal, or one to a line. It is never evaluated."""

import ast
import json
import re
from collections.abc import Sequence
from typing import Any

from haizen.core.errors import BadInput, one_line
from haizen.serialization.text import decode_text

_WORDNET_ID = re.compile(r"n\d{8}\s+")
_MAX_BYTES = 20_000_000


def read_synset(data: bytes) -> tuple[str, ...]:
    if len(data) > _MAX_BYTES:
        raise BadInput(f"it has {len(data):,} bytes, which is too many for a list of labels")
    text = decode_text(data).strip()
    if not text:
        raise BadInput("it is empty")
    if re.match(r"(?:#[^\r\n]*+\s+)*+(\{|\[\s*(u?['\"]|\]))", text):
        return _numbered(_literal(text))
    lines = [line.strip() for line in re.split(r"\r\n|\r|\n", text)]
    if "" in lines:
        raise BadInput(f"line {lines.index('') + 1} is empty, so the labels after it might be off by one")
    has_ids = all(map(_WORDNET_ID.match, lines))
    return tuple(line.split(None, 1)[1] if has_ids else line for line in lines)


def as_synset(labels: Sequence[str]) -> str:
    """Writes labels as the ASCII dict literal that Greengrass's samples evaluate, in any locale."""
    return "{" + ",\n ".join(f"{index}: {label!a}" for index, label in enumerate(labels)) + "}\n"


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
