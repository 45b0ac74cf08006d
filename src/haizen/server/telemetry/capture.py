"""--capture: a share of requests and their replies, as files. See docs/operate/observability.md."""

import base64
import itertools
import json
import os
import queue
import random
import re
import threading
from collections import deque
from datetime import UTC, datetime
from pathlib import Path
from typing import Any
from urllib.parse import quote

from haizen.core.errors import SetupError
from haizen.core.messages import header
from haizen.core.redaction import HIDDEN, bytes_without_keys
from haizen.core.settings import MB
from haizen.host.log import LogThrottle
from haizen.server.telemetry.request_trace import Captured, Hop, RequestTrace

FORMAT = 1
_RECORDS, _INPUTS = "records", "inputs"
_OWN_NAME = re.compile(r"\d{8}T\d{12}Z-[0-9a-f]{8}")  # Only files whose names match this are ever deleted.
_BLOCK_BYTES = 4096
_MAX_WAITING_BYTES = 64 * MB
_SHORTEST_KEY = 8
_LAST_WRITES_SECONDS = 5.0
_SUFFIXES = {
    b"\xff\xd8\xff": ".jpg", b"\x89PNG": ".png", b"GIF8": ".gif", b"\x93NUMPY": ".npy", b"{": ".json",
    b"[": ".json",
}  # fmt: skip


class Capture:
    """Writes captured requests on its own thread, and drops those that the disk cannot keep up with."""

    def __init__(self, folder: Path, share: float, max_bytes: int) -> None:
        self._folder, self._share, self._max_bytes = folder, share, max_bytes
        try:
            folder.mkdir(0o700, parents=True, exist_ok=True)
        except OSError as error:
            cause = "it is not a folder" if folder.exists() else error.strerror
            raise SetupError(f"--capture {folder}: {cause}") from None
        if not os.access(folder, os.W_OK | os.X_OK):
            raise SetupError(f"--capture {folder}: this user may not write there")
        self._waiting: queue.SimpleQueue[tuple[RequestTrace, Hop, Captured] | None] = queue.SimpleQueue()
        # Each counter is changed by only one thread, so neither needs a lock.
        self._bytes_given = self._bytes_done = 0
        self._kept: deque[tuple[list[Path], int]] = deque()  # Each request's files and size, oldest first.
        self._bytes_kept = 0
        # The thread starts on first use, since it would not survive a fork.
        self._writer: threading.Thread | None = None
        self._throttle = LogThrottle()

    def wants_one(self) -> bool:
        return random.random() < self._share

    def add(self, request_trace: RequestTrace, hop: Hop, captured: Captured) -> None:
        if self._bytes_given - self._bytes_done > _MAX_WAITING_BYTES:
            self._throttle.warn("capture: the disk does not keep up, so some requests are left out")
            return
        if not self._writer:
            self._writer = threading.Thread(target=self._write_them_all, daemon=True)
            self._writer.start()
        self._bytes_given += _weight_of(captured)
        self._waiting.put((request_trace, hop, captured))

    def close(self) -> None:
        if self._writer:
            self._waiting.put(None)
            self._writer.join(_LAST_WRITES_SECONDS)

    def _write_them_all(self) -> None:
        self._count_what_is_there()
        while entry := self._waiting.get():
            try:
                self._write(_files_of(*entry))
            except OSError as error:
                self._throttle.warn(f"capture: cannot write in {self._folder}: {error.strerror}")
            self._bytes_done += _weight_of(entry[2])
            del entry

    def _count_what_is_there(self) -> None:
        found: dict[str, list[Path]] = {}
        for path in itertools.chain(*(self._folder.glob(f"*/{kind}/*") for kind in (_RECORDS, _INPUTS))):
            if name := _OWN_NAME.match(path.name):
                found.setdefault(name[0], []).append(path)
        for _, paths in sorted(found.items()):
            try:
                self._keep(paths, sum(_on_disk(path.stat().st_size) for path in paths))
            except OSError:
                continue

    def _keep(self, paths: list[Path], size: int) -> None:
        self._kept.append((paths, size))
        self._bytes_kept += size

    def _write(self, files: dict[Path, bytes]) -> None:
        size = sum(_on_disk(len(data)) for data in files.values())
        if size > self._max_bytes:
            self._throttle.warn("capture: a request that alone is over --capture-max-mb is left out")
            return
        while self._bytes_kept + size > self._max_bytes:
            oldest, freed = self._kept.popleft()
            self._bytes_kept -= freed
            for path in oldest:
                path.unlink(missing_ok=True)
        paths = [self._folder / name for name in files]
        self._keep(paths, size)
        for path, data in zip(paths, files.values(), strict=True):
            _write_privately(path, data)


def _weight_of(captured: Captured) -> int:
    inputs = sum(len(data) for _, data in captured.inputs or ())
    return _BLOCK_BYTES + len(captured.body) + len(captured.reply) + inputs


def _on_disk(size: int) -> int:
    return -(-size // _BLOCK_BYTES) * _BLOCK_BYTES


def _write_privately(path: Path, data: bytes) -> None:
    """Writes a file that only its owner can read, atomically, so that no reader sees half of it."""
    if not path.parent.is_dir():
        for folder in reversed(path.parents[:3]):
            folder.mkdir(0o700, exist_ok=True)
    partial = path.with_name(f".{path.name}")
    try:
        with os.fdopen(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(data)
        partial.rename(path)
    except OSError:
        partial.unlink(missing_ok=True)
        raise


def _files_of(request_trace: RequestTrace, hop: Hop, captured: Captured) -> dict[Path, bytes]:
    """Returns one request's files. The record is last, so that it never names a file that is missing."""
    token = header(request_trace.headers, b"authorization").rpartition(b" ")[2]

    def cleaned(data: bytes) -> bytes:
        return bytes_without_keys(
            data.replace(token, HIDDEN.encode()) if len(token) >= _SHORTEST_KEY else data
        )

    when = datetime.fromtimestamp(hop.started, UTC)
    name = f"{when:%Y%m%dT%H%M%S%f}Z-{random.getrandbits(32):08x}"
    # Only answered requests leave inputs, so that the model accepts every captured input.
    was_answered = hop.status < 400
    inputs = {
        f"{_INPUTS}/{name}-{number}{suffix or _suffix_of(data)}": cleaned(data)
        for number, (suffix, data) in enumerate(captured.inputs or () if was_answered else ())
    }
    body = cleaned(captured.body)
    file = next((path for path, data in inputs.items() if data == body), None)
    request_type = header(request_trace.headers, b"content-type")
    record = {
        "format": FORMAT,
        "time": when.isoformat(timespec="milliseconds").replace("+00:00", "Z"),
        "request_id": request_trace.request_id,
        "trace_id": request_trace.trace_id,
        "endpoint": hop.endpoint,
        "version": hop.version,
        "build": hop.build,
        "protocol": request_trace.protocol,
        "path": request_trace.path,
        "status": hop.status,
        "error": hop.error_code or None,
        "duration_ms": round((hop.ended - hop.started) * 1000, 3),
        "inputs": list(inputs),
        "request": _typed(request_type, _held(body, file)),
        "reply": _typed(captured.reply_type, _held(cleaned(bytes(captured.reply))))
        | ({"is_cut_short": True} if captured.is_cut_short else {}),
    }
    files = inputs | {f"{_RECORDS}/{name}.json": json.dumps(record).encode() + b"\n"}
    folder = re.sub(r"^\.", "%2E", quote(hop.endpoint, safe=""))
    return {Path(folder, path): data for path, data in files.items()}


def _suffix_of(data: bytes) -> str:
    return next((suffix for start, suffix in _SUFFIXES.items() if data.startswith(start)), ".bin")


def _typed(content_type: bytes, body: dict[str, Any]) -> dict[str, Any]:
    return {"content_type": content_type.decode("latin-1"), **body}


def _held(data: bytes, file: str | None = None) -> dict[str, str]:
    """Returns how a record holds `data`: as text, as the name of an identical `file`, or in base64."""
    try:
        return {"text": data.decode()}
    except UnicodeDecodeError:
        return {"file": file} if file else {"b64": base64.b64encode(data).decode()}
