"""Decide, at a start, between an endpoint's stored changes and what the command line or a config says.

The stored changes win, unless the words differ or the model's files were edited after the last of them. The
functions that look at files may block.
"""

from collections.abc import Iterable
from pathlib import Path

import msgspec
from msgspec.structs import replace

from haizen.artifacts.changes import model_marks
from haizen.artifacts.kinds import MODEL, kind_for
from haizen.artifacts.relative import file_in
from haizen.core.model_spec import ModelSpec
from haizen.host.files import cache_key, sha256_of
from haizen.server.state.records import Declared, EndpointRecord


def declared(words: object, specs: Iterable[ModelSpec]) -> Declared:
    """It has no digest of the files until `with_files_as_they_are`."""
    return Declared(cache_key(msgspec.json.encode(words)), tuple(specs))


def with_files_as_they_are(given: Declared, by_contents: bool) -> Declared:
    """Fronts that share a state each have their own files, so they go by contents, and not by times."""
    digests, code = [], dict[str, str]()
    for spec in given.specs:
        marks = _marks_of(spec, by_contents)
        digests.append(cache_key(marks))
        code |= {cache_key(path): cache_key(mark) for path, mark in marks}
        code[f"requirements {len(digests)}"] = str(
            sum(path.endswith("requirements.txt") for path, _ in marks)
        )
    # A new file in a model's folder may be read in place of another. One beside code changes nothing by
    # itself, unless it lists packages.
    is_code = all(kind_for(spec.order("model")) is not MODEL for spec in given.specs)
    return replace(given, files=cache_key(digests), each_file=code if is_code else {})


def _marks_of(spec: ModelSpec, by_contents: bool) -> list[tuple[str, object]]:
    """Stored digests were made from exactly this list, in this order."""
    marks = model_marks(spec.order("model"))
    if not by_contents:
        return sorted((str(path), mark) for path, mark in marks.items())
    return [(str(path), digest) for path in sorted(marks) if (digest := _contents_of(path)) is not None]


def _contents_of(path: Path) -> str | bool | None:
    try:
        return path.is_file() and sha256_of(path)
    except OSError:
        return None


def has_followed(record: EndpointRecord | None, now: Declared) -> bool:
    """Whether the record was last changed with these words and files in force."""
    before = record.declared if record else None
    if record is None or before is None or before.words != now.words:
        return False
    if before.files == now.files:
        return True
    # Beside code, a file that came or went is no edit. Nor is an edit to the source of a deployed version,
    # which its owner may overwrite.
    deployed = _keys_of(each.model.spec for each in record.versions) - _keys_of(now.specs)
    in_both = (before.each_file.keys() & now.each_file.keys()) - deployed
    return bool(in_both) and all(before.each_file[key] == now.each_file[key] for key in in_both)


def _keys_of(specs: Iterable[ModelSpec]) -> set[str]:
    """The keys that their own files have in `Declared.each_file`."""
    return {cache_key(str(Path(file_in(each.source)).expanduser().absolute())) for each in specs}
