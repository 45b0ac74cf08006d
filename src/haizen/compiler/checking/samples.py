"""--samples: find a user's inputs, and keep those that calibrate apart from those that judge."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from haizen.compiler.selection.margins import REACH
from haizen.core.errors import HaizenError, SetupError
from haizen.core.modality import modality_named
from haizen.core.predictor import Signature
from haizen.core.tensors import Tensors
from haizen.modalities.conversions import convert
from haizen.serialization.text import decode_text, parse_json
from haizen.tasks.base import Task

MIN_CALIBRATION, MAX_CALIBRATION = 16, 300
MIN_JUDGED, MAX_JUDGED = 50, 1000
_MAX_SAMPLES = MAX_CALIBRATION + MAX_JUDGED
_TABLES = (".csv", ".tsv", ".xls", ".xlsx", ".parquet")


@dataclass(frozen=True)
class Sample:
    instance: Any
    feeds: Tensors


@dataclass(frozen=True)
class Samples:
    calibration: Sequence[Sample] = ()
    judged: Sequence[Sample] = ()
    notes: tuple[str, ...] = ()


def sample_files(given: str) -> list[Path]:
    """Returns the given file, or the files under a folder.

    If there are too many, it returns a fixed pseudo-random subset.
    """
    root = Path(given).expanduser()
    if root.is_file():
        return [root]
    if not root.is_dir():
        raise SetupError(f"--samples {given}: no such file or folder")
    relative = (path.relative_to(root) for path in root.rglob("*") if path.is_file())
    names = [name for name in relative if not any(part.startswith(".") for part in name.parts)]
    if not names:
        raise SetupError(f"--samples {given}: the folder has no files")
    names.sort(key=lambda name: hashlib.sha256(bytes(name)).digest())
    return [root / name for name in names[:_MAX_SAMPLES]]


def needed_to_judge(min_agreement: float, ranks: bool = False) -> int:
    """Returns how many samples must be judged so that one disagreement alone cannot fail a build.

    A task that `ranks` needs fewer, since its guard learns from every sample and not only from those that
    disagree. The number is kept between MIN_JUDGED and MAX_JUDGED.
    """
    count = 1 / max(1 - min_agreement, 1e-9) / (REACH if ranks else 1)
    return min(max(MIN_JUDGED, math.ceil(round(count, 6))), MAX_JUDGED)


def load_samples(given: str, task: Task[Any], min_agreement: float, most: int | None = None) -> Samples:
    """With `most`, reading stops at that many samples."""
    distinct: dict[bytes, Sample] = {}
    unreadable: list[str] = []
    repeats = 0
    for where, data, is_json in _entries(sample_files(given), task.signature):
        try:
            instance = convert(
                parse_json(data) if is_json else data, "value" if is_json else "blob", task.signature
            )
            feeds = task.prepare(instance, {}, {}).feeds
        except HaizenError as error:
            unreadable.append(f"{where}: {error}")
            continue
        # Duplicates are dropped, so that no judged sample was also used for calibration.
        fingerprint = _fingerprint(feeds)
        repeats += fingerprint in distinct
        distinct[fingerprint] = Sample(instance, feeds)
        if len(distinct) == most:
            break
    if not distinct:
        raise SetupError(
            f"--samples {given} has no usable sample" + "".join(f": {u}" for u in unreadable[:1])
        )

    shuffled = [distinct[fingerprint] for fingerprint in sorted(distinct)][:_MAX_SAMPLES]
    spare = len(shuffled) - needed_to_judge(min_agreement, task.ranks)
    count = min(max(len(shuffled) // 4, MIN_CALIBRATION), MAX_CALIBRATION, spare)
    count = count if count >= MIN_CALIBRATION else 0
    notes = [f"{len(unreadable)} unreadable samples were left out, such as {u}" for u in unreadable[:1]]
    notes += [f"{repeats} repeated samples were left out."] if repeats else []
    return Samples(shuffled[:count], shuffled[count:][:MAX_JUDGED], tuple(notes))


def _entries(files: list[Path], signature: Signature) -> Iterator[tuple[str, bytes, bool]]:
    """Where each sample is, its bytes, and whether they are JSON."""
    modality = modality_named(signature.takes)
    for path in files:
        suffix = path.suffix.lower()
        if suffix in _TABLES and not modality.is_a_file:
            raise SetupError(f"--samples: {path.name} is a table; give one sample a line, as .txt or .jsonl")
        data = path.read_bytes()
        is_json_lines = suffix in (".jsonl", ".ndjson")
        if modality.is_text and suffix == ".json":
            raise SetupError(f"--samples: give the texts in {path.name} one a line, as .txt or .jsonl")
        if not is_json_lines and (not modality.is_text or len(files) > 1):
            yield path.name, data, False
            continue
        try:
            # Not splitlines(): it also splits at characters that may stand inside a JSON string.
            lines = decode_text(data).replace("\r\n", "\n").replace("\r", "\n").split("\n")
        except HaizenError as error:
            raise SetupError(f"--samples: {path.name}: {error}") from error
        numbered = [(number, line) for number, line in enumerate(lines, 1) if line.strip()]
        for number, line in numbered[:: math.ceil(len(numbered) / (2 * _MAX_SAMPLES)) or 1]:
            yield f"{path.name} line {number}", line.encode(), is_json_lines


def _fingerprint(feeds: Tensors) -> bytes:
    digest = hashlib.sha256()
    for array in feeds.values():
        digest.update(repr(array.shape).encode())
        digest.update(repr(array.tolist()).encode() if array.dtype.hasobject else array.tobytes())
    return digest.digest()
