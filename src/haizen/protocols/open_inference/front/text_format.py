"""Protobuf's text format with no schema, so that a block can be passed over without knowing its fields."""

import json
import re
from typing import Any

from google.protobuf.text_format import Tokenizer

# Each field has a list of its values, which are strings, integers and more messages.
Message = dict[str, list[Any]]

_CLOSING = {"{": "}", "<": ">"}


def parse(text: str) -> Message:
    """Raises protobuf's ParseError, which gives the line and the column."""
    return _message(Tokenizer(text.splitlines()), "")


def _message(tokens: Any, closing: str) -> Message:
    message: Message = {}
    while not (tokens.TryConsume(closing) if closing else tokens.AtEnd()):
        values = message.setdefault(tokens.ConsumeIdentifier(), [])
        tokens.TryConsume(":")
        if not tokens.TryConsume("["):
            values.append(_value(tokens))
        elif not tokens.TryConsume("]"):
            values.append(_value(tokens))
            while not tokens.TryConsume("]"):
                tokens.Consume(",")
                values.append(_value(tokens))
        if not tokens.TryConsume(","):
            tokens.TryConsume(";")
    return message


def _value(tokens: Any) -> Any:
    token: str = tokens.token
    if token.startswith(("'", '"')):
        return tokens.ConsumeString()
    if token in _CLOSING:
        tokens.NextToken()
        return _message(tokens, _CLOSING[token])
    if not re.match(r"[\w.+-]", token):
        raise tokens.ParseError("Expected a value.")
    if re.fullmatch(r"-?[0-9]+|-?0[xX][0-9a-fA-F]+", token):
        return tokens.ConsumeInteger()
    tokens.NextToken()
    return token


def from_json(message: dict[str, Any], maps: tuple[str, ...]) -> str:
    """Converts protobuf's JSON to its text format. `maps` names the fields that are maps."""
    fields = []
    for key, given in message.items():
        name = re.sub(r"\W", "_", re.sub(r"(?<=[a-z])[A-Z]", r"_\g<0>", key).lower())
        if name in maps and isinstance(given, dict):
            given = [{"key": key, "value": value} for key, value in given.items()]
        for value in given if isinstance(given, list) else [] if given is None else [given]:
            is_a_message = isinstance(value, dict)
            text = (
                f"{{ {from_json(value, maps)} }}" if is_a_message else json.dumps(value, ensure_ascii=False)
            )
            fields.append(f"{name}: {text}")
    return " ".join(fields)
