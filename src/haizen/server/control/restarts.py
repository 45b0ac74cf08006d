"""Decide, at a start, between an endpoint's stored changes and what the command line or a config says.

The stored changes win, unless the declared settings now differ or the model's files were edited after the
last stored change. The functions that read files may block.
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
    """Returns a declaration's digest. `with_files_as_they_are` adds the digests of its files."""
    return Declared(cache_key(msgspec.json.encode(words)), tuple(specs))


def with_files_as_they_are(given: Declared, by_contents: bool) -> Declared:
    """Adds the files' digests. Fronts that share a state have their own files, and so go `by_contents`."""
    digests, code = [], dict[str, str]()
    for spec in given.specs:
        marks = _marks_of(spec, by_contents)
        digests.append(cache_key(marks))
        code |= {cache_key(path): cache_key(mark) for path, mark in marks}
        code[f"requirements {len(digests)}"] = str(
            sum(path.endswith("requirements.txt") for path, _ in marks)
        )
    # A new file in a model's folder may be read in place of another. A new file beside code changes nothing
    # by itself, unless it lists packages.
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
    """Returns whether the record was last changed while these same settings and files were declared."""
    before = record.declared if record else None
    if record is None or before is None or before.words != now.words:
        return False
    if before.files == now.files:
        return True
    # A file that was added or removed beside code does not count as an edit. Nor does a change to the source
    # of a deployed version, which its owner may overwrite.
    deployed = _keys_of(each.model.spec for each in record.versions) - _keys_of(now.specs)
    in_both = (before.each_file.keys() & now.each_file.keys()) - deployed
    return bool(in_both) and all(before.each_file[key] == now.each_file[key] for key in in_both)


def _keys_of(specs: Iterable[ModelSpec]) -> set[str]:
    """Returns the keys that the specs' source files have in `Declared.each_file`."""
    return {cache_key(str(Path(file_in(each.source)).expanduser().absolute())) for each in specs}
