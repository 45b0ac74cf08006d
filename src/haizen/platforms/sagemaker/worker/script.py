"""What both kinds of handler share: importing the script, and turning what it returns into a reply."""

import contextlib
import logging
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from haizen.artifacts.snapshots.guard import guard_snapshot
from haizen.core.errors import Cancelled, HaizenError, ModelError, SetupError, one_line
from haizen.core.messages import Reply, Request
from haizen.core.predictor import Call
from haizen.host.tracebacks import print_user_traceback
from haizen.modalities.values import to_json
from haizen.platforms.sagemaker.messages import Archive
from haizen.platforms.sagemaker.worker.old_protobuf import rebuild_old_modules
from haizen.runtime.python.importing import import_file


def import_script(archive: Archive) -> ModuleType:
    logging.basicConfig(stream=sys.stdout, format="%(message)s", level=logging.WARNING)
    guard_snapshot(Path(archive.folder))
    os.chdir(archive.folder)
    if not archive.script:
        return ModuleType("inference")
    code = Path(archive.script).parent
    sys.path[:0] = [str(code), str(code / "lib")]
    # The shims go last, so that the real packages win if they are installed.
    sys.path.append(str(Path(__file__).parents[1] / "shims"))
    rebuild_old_modules([str(code), archive.packages or str(code)])
    return import_file(Path(archive.script))


def headers_of(request: Request) -> dict[str, str]:
    return {name.decode("latin-1").lower(): value.decode("latin-1") for name, value in request.headers}


@contextlib.contextmanager
def as_the_handlers_failure() -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        if isinstance(error, HaizenError) and not isinstance(error, SetupError):
            raise
        status = getattr(error, "status_code", None)  # The toolkit's errors carry their own status.
        if isinstance(status, int) and 400 <= status < 600 and hasattr(error, "phrase"):
            failure = ModelError(str(getattr(error, "message", error)))
            failure.status = int(status)
        else:
            print_user_traceback(error)
            failure = ModelError(one_line(error, 2000))
        raise failure from None


def reply_from(returned: Any, default_type: str, call: Call) -> Reply:
    """Builds a reply from a handler's body, or its (body, content type). An iterator is streamed."""
    status = 200
    if hasattr(returned, "get_data"):  # scikit-learn's container lets a hook return a Flask response.
        status, returned = returned.status_code, (returned.get_data(), returned.mimetype)
    is_pair = isinstance(returned, tuple) and len(returned) == 2 and isinstance(returned[1], str | None)
    body, kind = returned if is_pair else (returned, None)
    kind = kind or default_type
    if not (kind.isascii() and kind.isprintable()):
        raise ModelError(f"the handler gave the content type {kind[:100]!r}, which no header can hold")
    if not isinstance(body, Iterator):
        return Reply(status, [], _as_bytes(body), kind.encode())
    pieces = []
    for piece in body:
        if call.may_stream:
            call.send(Reply(status, [], _as_bytes(piece), kind.encode()))
        else:
            pieces.append(_as_bytes(piece))
        if not call.is_wanted():
            raise Cancelled("the client left")
    return Reply(status, [], b"".join(pieces), kind.encode())


def _as_bytes(body: Any) -> bytes:
    if isinstance(body, bytes | bytearray | memoryview):
        return bytes(body)
    return body.encode() if isinstance(body, str) else to_json(body)
