"""What a model says beside its answer to a record, such as that it cut the text."""

from collections.abc import Iterator, Mapping
from urllib.parse import unquote

from haizen.core.errors import HaizenError
from haizen.core.messages import Result, header
from haizen.core.notices import without_instances

_UNSEEN = "unseen"
_MEANINGS = {
    "truncated": "text that was cut to the model's limit",
    "resized": "a picture that was resized to fit the model",
}


def notices_in(outcome: Result | HaizenError) -> dict[str, str]:
    if isinstance(outcome, HaizenError) or outcome.status >= 300:
        return {}
    found = ((kind, header(outcome.headers, f"x-haizen-{kind}".encode())) for kind in (*_MEANINGS, _UNSEEN))
    return {kind: text.decode(errors="replace") for kind, text in found if text}


def notices_field(outcome: Result | HaizenError) -> dict[str, dict[str, str]]:
    """Returns the "notices" field of the record's line, or no field if there is no notice."""
    notices = {kind: unquote(text) for kind, text in notices_in(outcome).items()}
    return {"notices": notices} if notices else {}


def unseen_columns(notices: Mapping[str, str]) -> list[str]:
    return [unquote(name) for name in without_instances(notices).get(_UNSEEN, "").split(",") if name]


def warnings_for(counts: Mapping[str, int], columns: Mapping[str, int]) -> Iterator[str]:
    for kind, count in counts.items():
        if kind == _UNSEEN:
            listed = ", ".join(f"{name} ({count:,})" for name, count in columns.items())
            yield f"records have categories that the model has not seen: {listed}"
        else:
            yield f"{count:,} record{' has' if count == 1 else 's have'} {_MEANINGS[kind]}"
