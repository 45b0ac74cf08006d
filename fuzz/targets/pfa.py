"""PFA documents, loaded and then scored, and the rows that they are given."""

import json
from pathlib import Path

from readers import Reader, as_bytes, from_a_file
from test_pfa import ANSWERS, AS_YAML, CELLS, FUNCTIONS, GOOD_ROW, ROW, as_json, document, echo

from haizen.runtime.rows.pfa import load_pfa, scope
from haizen.serialization.text import parse_json

scope.MAX_STEPS = 2000  # An endless loop would otherwise take seconds.


def small_document(action: str, output: object) -> object:
    """With only the cells and functions that it names, so that most changes fall on the action."""
    body, text = as_json(action), json.dumps(as_json(action))
    cells = {name: cell for name, cell in CELLS.items() if name in text}
    symbols = [{"let": {name: {"cell": name} for name in cells}}] if cells else []
    functions = {name: each for name, each in FUNCTIONS.items() if f"u.{name}" in text}
    return document(
        output, *symbols, *(body if isinstance(body, list) else [body]), cells=cells, fcns=functions
    )


def load_and_score(path: Path) -> None:
    json.dumps(load_pfa(path).score(None))


_ECHO = echo(ROW)
READERS = [
    from_a_file(
        "model.pfa", load_and_score, AS_YAML, *(small_document(a, output) for a, output, _ in ANSWERS)
    ),
    Reader("a row", lambda data: _ECHO.score(parse_json(data)), [as_bytes(GOOD_ROW)]),
]
