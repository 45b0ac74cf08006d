"""The body of POST /v2/models/NAME/infer: JSON, then any binary tensors."""

import functools
from typing import Any

import msgspec
from msgspec import Struct

from haizen.core.errors import BadInput, HaizenError, one_line
from haizen.core.messages import JSON_TYPE, Headers, Request, Result, Target, header, plain_error_result
from haizen.core.predictor import Call, Description
from haizen.core.tensors import Array, TensorSpec
from haizen.modalities.tensor import raw_tensors
from haizen.modalities.tensor.arrays import spelled_strings, to_array
from haizen.protocols.open_inference.common import DATATYPES, HEADER_LENGTH
from haizen.protocols.open_inference.worker import tensors
from haizen.runtime.codec import Encode
from haizen.serialization.compression import compressed, inflated
from haizen.serialization.json_bodies import parse_body
from haizen.serialization.json_writing import with_bare_nans, write_json
from haizen.serialization.text import preview

_IS_DATA = {("inputs", "data")}.__contains__
_BINARY_TYPE = (b"content-type", b"application/octet-stream")


class _Input(Struct):
    name: str
    shape: list[int]
    datatype: str
    parameters: dict[str, Any] | None = None
    data: Any = None


class _Output(Struct):
    name: str
    parameters: dict[str, Any] | None = None


class _Inference(Struct):
    inputs: list[_Input]
    id: str | None = None
    parameters: dict[str, Any] | None = None
    outputs: list[_Output] | None = None


class RestCodec:
    def decode(self, request: Request, description: Description) -> tuple[Call, Encode]:
        target = Target.of(request)
        body = inflated(request.body, request.headers, target.body_limit)
        length = _json_length(request.headers, len(body))
        try:
            message = msgspec.convert(parse_body(body[:length], _IS_DATA), _Inference)
        except msgspec.ValidationError as error:
            raise BadInput(f"not an inference request: {one_line(error)}") from None
        inputs, rest = [], memoryview(body)[length:]
        for each in message.inputs:
            array, size = _read(each, rest)
            inputs.append((each.name, array))
            rest = rest[size:]
            each.data = None
        if len(rest):
            raise BadInput(f"{len(rest)} bytes follow the last binary input; check each binary_data_size")
        call = tensors.call_for(target, description, inputs, message.parameters or {}, request.headers)
        return call, functools.partial(_encode, target, message, request.headers)

    def encode_error(self, error: HaizenError) -> Result:
        return plain_error_result(error)


def _json_length(headers: Headers, size: int) -> int:
    given = header(headers, HEADER_LENGTH)
    if given and not (given.isdigit() and len(given) < 20 and int(given) <= size):
        raise BadInput(f"Inference-Header-Content-Length is {preview(given)}, but the body has {size} bytes")
    return int(given or size)


def _read(given: _Input, binary: memoryview) -> tuple[Array, int]:
    """Returns the tensor, and how many bytes of `binary` it used."""
    name, parameters = given.name[:80], given.parameters or {}
    dtype, size = tensors.dtype_named(name, given.datatype, parameters), parameters.get("binary_data_size")
    if (size is None) == (given.data is None):
        raise BadInput(f"input {name!r} must have either data or the parameter binary_data_size")
    if size is None:
        array = to_array(
            given.data, TensorSpec(name, dtype, tuple(given.shape), holds_bytes=True), is_strict=True
        )
        if array.ndim > 1 and list(array.shape) != given.shape:
            raise BadInput(
                f"input {name!r} has shape {given.shape}, but its data is nested as {list(array.shape)}"
            )
        return raw_tensors.shaped(name, array, given.shape), 0
    if type(size) is not int or not 0 <= size <= len(binary):
        raise BadInput(
            f"input {name!r} has the binary_data_size {preview(size)}, but {len(binary)} bytes are left"
        )
    return tensors.from_binary(name, dtype, given.shape, binary[:size]), size


def _encode(target: Target, message: _Inference, headers: Headers, call: Call, answers: list[Any]) -> Result:
    wanted = [(each.name, each.parameters or {}) for each in message.outputs or ()]
    is_binary_by_default = (message.parameters or {}).get("binary_data_output", False)
    outputs, blobs = [], []
    for name, array in tensors.wanted_outputs(target, call, answers, wanted).items():
        dtype = raw_tensors.dtype_of(array)
        output: dict[str, Any] = {"name": name, "datatype": DATATYPES[dtype], "shape": array.shape}
        if dict(wanted).get(name, {}).get("binary_data", is_binary_by_default):
            blobs.append(tensors.to_binary(array))
            output["parameters"] = {"binary_data_size": len(blobs[-1])}
        else:
            output["data"] = _strings(name, array) if dtype == "object" else array.ravel()
        outputs.append(output)
    reply: dict[str, Any] = {
        "model_name": target.name,
        "model_version": str(target.version),
        "outputs": outputs,
    }
    reply |= {key: value for key, value in (("id", message.id), ("parameters", call.notices)) if value}
    head = write_json(reply, with_bare_nans, end=b"")
    if blobs:
        sized = [_BINARY_TYPE, (HEADER_LENGTH, b"%d" % len(head))]
        return compressed(Result(200, sized, b"".join([head, *blobs])), headers)
    return compressed(Result(200, [JSON_TYPE], head), headers)


def _strings(name: str, array: Array) -> list[str]:
    items: list[Any] = spelled_strings(array).ravel().tolist()
    if not all(isinstance(item, str) for item in items):
        raise BadInput(f"output {name!r} is not text, so JSON cannot hold it; ask for it with binary_data")
    return items
