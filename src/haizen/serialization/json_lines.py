"""JSON Lines bodies."""

import json
import re
from typing import Any

from haizen.serialization.bounds import MAX_GRAPH_INSTANCES, check_count, check_json
from haizen.serialization.json_bodies import without_repeats
from haizen.serialization.progress import report_progress
from haizen.serialization.text import reading_json, with_whole_characters

_SPACE = re.compile(r"\s*")
_ROWS_AT_ONCE = 128
_decoder = json.JSONDecoder(object_pairs_hook=without_repeats)


def read_json_values(text: str) -> list[Any]:
    """One JSON value, or several in a row."""
    check_json(text)
    text = with_whole_characters(text)
    values, position = [], 0
    with reading_json():
        while (position := _SPACE.match(text, position).end()) < len(text):  # type: ignore[union-attr]
            value, position = _decoder.raw_decode(text, position)
            values.append(value)
            check_count(len(values), MAX_GRAPH_INSTANCES, "lines or more")
            if not len(values) % _ROWS_AT_ONCE:
                report_progress()
    return values
