"""For --capture: a call's instances, from any protocol, as files for `--samples` and `haizen batch`."""

import contextlib
from typing import Any

from haizen.core.messages import Request
from haizen.core.predictor import Call
from haizen.modalities.tensor.numpy_files import write_npz
from haizen.modalities.values import to_json
from haizen.serialization.bodies import is_multipart
from haizen.serialization.multipart import parse_multipart

File = tuple[str, bytes]  # A suffix and the contents. With no suffix, the first bytes decide the type.


def files_of(call: Call) -> list[File]:
    with contextlib.suppress(Exception):  # A failure to capture must not fail the request.
        if call.signature.takes == "rows":
            return [(".jsonl", _lines_of(call))]
        if call.signature.takes == "tensors":
            return [(".npz", write_npz(each)) for each in call.instances]
        if call.signature.takes == "request":
            return [file for each in call.instances for file in _in_a_request(each)]
        return [_file_of(each, call) for each in call.instances]
    return []


def _lines_of(call: Call) -> bytes:
    rows = [row for each in call.instances for row in (each if isinstance(each, list) else [each])]
    return b"".join(to_json(row if call.signature.columns else row[0]) + b"\n" for row in rows)


def _in_a_request(request: Request) -> list[File]:
    """Returns a request's body as a file. A form with several parts gives none, as no file can replay it."""
    content_type = next((value for name, value in request.headers if name.lower() == b"content-type"), b"")
    if not is_multipart(request.body, content_type):
        return [(".txt" if content_type.startswith(b"text/plain") else "", request.body)]
    parts = parse_multipart(request.body, content_type)
    return [("", parts[0].data)] if len(parts) == 1 else []


def _file_of(instance: Any, call: Call) -> File:
    parameters = call.signature.parameters
    only = (
        instance[parameters[0].name] if parameters and instance.keys() == {parameters[0].name} else instance
    )
    if isinstance(only, str):
        return ".txt", only.encode()
    return ("", bytes(only)) if isinstance(only, bytes | bytearray) else (".json", to_json(instance))
