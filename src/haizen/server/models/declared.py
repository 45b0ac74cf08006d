"""Decide, at a start, between an endpoint's stored changes and what the command line or a config says.

The stored changes win, unless the words differ or the model's files were edited after the last of them.
Fronts that share a state each have their own files, so they go by contents, and not by times.
"""

import contextlib
from collections.abc import Iterable

import msgspec
from msgspec.structs import replace

from haizen.artifacts.changes import fingerprint_of, model_marks
from haizen.core.model_spec import CompileOrder, ModelSpec
from haizen.host.files import cache_key, sha256_of
from haizen.server.state.records import Declared, EndpointRecord


def fingerprint(order: CompileOrder, of_every_file: bool, by_contents: bool) -> str:
    """This and the others here may block."""
    if not by_contents:
        return fingerprint_of(order, of_every_file)
    digests = []
    for path in sorted(model_marks(order, of_every_file)):
        with contextlib.suppress(OSError):
            digests.append((str(path), path.is_file() and sha256_of(path)))
    return cache_key(digests)


def declared(words: object, specs: Iterable[ModelSpec], by_contents: bool = False) -> Declared:
    return refreshed(Declared(cache_key(msgspec.json.encode(words)), tuple(specs)), by_contents)


def refreshed(given: Declared, by_contents: bool = False) -> Declared:
    marks = [fingerprint(spec.order("model"), False, by_contents) for spec in given.specs]
    return replace(given, files=cache_key(marks))


def has_followed(record: EndpointRecord | None, now: Declared) -> bool:
    before = record.declared if record else None
    return before is not None and (before.words, before.files) == (now.words, now.files)
