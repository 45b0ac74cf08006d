"""Decide, at a start, between an endpoint's stored changes and what the command line or a config says.

The stored changes win, unless the words differ or the model's files were edited after the last of them.
"""

from collections.abc import Iterable

import msgspec
from msgspec.structs import replace

from haizen.core.specs import Spec
from haizen.host.files import cache_key
from haizen.serving.records import Declared, EndpointRecord
from haizen.sources.changes import fingerprint_of


def declared(words: object, specs: Iterable[Spec]) -> Declared:
    """This and the others here may block."""
    return refreshed(Declared(cache_key(msgspec.json.encode(words)), tuple(specs)))


def refreshed(given: Declared) -> Declared:
    return replace(given, files=cache_key([fingerprint_of(spec.order("model")) for spec in given.specs]))


def has_followed(record: EndpointRecord | None, now: Declared) -> bool:
    before = record.declared if record else None
    return before is not None and (before.words, before.files) == (now.words, now.files)
