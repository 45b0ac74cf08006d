"""The messages of ModelInfer and ModelStreamInfer."""

import functools
from typing import Any

from haizen.core.errors import BadInput, HaizenError
from haizen.core.messages import Request, Result, Target, bare_error_result
from haizen.core.predictor import END_OF_STREAM, Call, Description
from haizen.core.tensors import Array
from haizen.modalities.tensor import raw_tensors
from haizen.modalities.tensor.arrays import strings_array
from haizen.protocols.open_inference.common import DATATYPES, GRPC_STREAM
from haizen.protocols.open_inference.worker import tensors
from haizen.protocols.protos import inference
from haizen.runtime.codec import Encode
from haizen.serialization.protobuf import parsed, plain_parameters

_CONTENTS = {
    "bool": "bool", "int8": "int", "int16": "int", "int32": "int", "int64": "int64", "uint8": "uint",
    "uint16": "uint", "uint32": "uint", "uint64": "uint64", "float32": "fp32", "float64": "fp64",
    "object": "bytes",
}  # fmt: skip


class GrpcCodec:
    def decode(self, request: Request, description: Description) -> tuple[Call, Encode]:
        target = Target.of(request)
        message = parsed(inference.ModelInferRequest, request.body)
        raw = message.raw_input_contents
        if raw and len(raw) != len(message.inputs):
            raise BadInput(f"the request has {len(message.inputs)} inputs and {len(raw)} raw_input_contents")
        inputs = [(each.name, _read(each, raw[n] if raw else None)) for n, each in enumerate(message.inputs)]
        call = tensors.call_for(
            target, description, inputs, plain_parameters(message.parameters), request.headers
        )
        is_stream = target.method == GRPC_STREAM
        call.may_stream = is_stream and len(call.instances) == 1
        wanted = [(each.name, plain_parameters(each.parameters)) for each in message.outputs]
        return call, functools.partial(_encode, target, message.id, wanted, is_stream)

    def encode_error(self, error: HaizenError) -> Result:
        return bare_error_result(error)


def _read(given: Any, raw: bytes | None) -> Array:
    name, shape = given.name[:80], given.shape[:]
    dtype = tensors.dtype_named(name, given.datatype, given.parameters)
    if raw is not None:
        if given.contents.ByteSize():
            raise BadInput(f"input {name!r} has contents, which cannot stand beside raw_input_contents")
        return tensors.from_binary(name, dtype, shape, raw)
    if dtype not in _CONTENTS:
        raise BadInput(f"input {name!r} is {given.datatype}, which only raw_input_contents can hold")
    if dtype == "object":
        return raw_tensors.shaped(name, strings_array(given.contents.bytes_contents[:]), shape)
    flat = raw_tensors.from_list(name, dtype, given.contents, f"{_CONTENTS[dtype]}_contents")
    return raw_tensors.shaped(name, flat, shape)


def _encode(
    target: Target, request_id: str, wanted: tensors.Wanted, is_stream: bool, call: Call, answers: list[Any]
) -> Result:
    """Encodes the outputs as raw contents, the only place from which Triton's client reads numbers."""
    if answers[0] is END_OF_STREAM:
        return Result(200, [], b"")
    response = inference.ModelInferResponse(
        model_name=target.name, model_version=str(target.version), id=request_id
    )
    for name, array in tensors.wanted_outputs(target, call, answers, wanted).items():
        response.outputs.add(name=name, datatype=DATATYPES[raw_tensors.dtype_of(array)], shape=array.shape)
        response.raw_output_contents.append(tensors.to_binary(array))
    for name, notice in call.notices.items():
        response.parameters[name].string_param = notice
    message = inference.ModelStreamInferResponse(infer_response=response) if is_stream else response
    return Result(200, [], message.SerializeToString())
