"""Vertex AI's `instances` and `predictions`, over REST and gRPC. Any model answers as it does on /predict."""

import functools
import json
from typing import Any

from haizen.core.errors import BadInput, HaizenError, ModelError
from haizen.core.messages import JSON_TYPE, Request, Result, Target, bare_error_result
from haizen.core.predictor import Call, Description
from haizen.modalities.table.number_rows import take_only_numbers
from haizen.modalities.tensor_view import body_of, headers_for_bodies
from haizen.platforms.vertex.common import IN_A_CONTAINER, google_error, with_integers
from haizen.runtime.codec import Encode, codec_named
from haizen.serialization.bodies import check_instances
from haizen.serialization.json_arrays import JsonArray
from haizen.serialization.json_bodies import parse_body
from haizen.serialization.protobuf import parsed
from haizen.serialization.text import ascii_start, preview


class RestCodec:
    def decode(self, request: Request, description: Description) -> tuple[Call, Encode]:
        is_raw_too, request = Target.of(request).method == IN_A_CONTAINER, request._replace(query=b"")
        if is_raw_too and (
            description.signatures[0].reads_instances or not ascii_start(request.body).startswith(b"{")
        ):
            return codec_named("native").decode(request, description)
        signature = description.signatures[0]
        takes_numbers = signature.takes == "tensors" or take_only_numbers(signature.columns)
        value = parse_body(request.body, lambda keys: takes_numbers and keys[:1] != ("parameters",))
        if not isinstance(value, dict) or "instances" not in value:
            if is_raw_too:
                return codec_named("native").decode(request, description)
            raise BadInput(f'expected {{"instances": [...]}}; got {preview(value)}')
        if takes_numbers and value.keys() <= {"instances", "parameters"}:
            # The body is passed on as it is, since it may be too large to encode again.
            return _decode_json(request.body, 0, request, description)
        return _decode(value["instances"], value.get("parameters"), request, description)

    def encode_error(self, error: HaizenError) -> Result:
        return google_error(error)


class GrpcCodec:
    def decode(self, request: Request, description: Description) -> tuple[Call, Encode]:
        from haizen.protocols.protos import vertex

        message = parsed(vertex.PredictRequest, request.body)
        instances = list(map(_from_message, message.instances))
        call, encode = _decode(instances, _from_message(message.parameters), request, description)
        return call, functools.partial(_as_message, encode)

    def encode_error(self, error: HaizenError) -> Result:
        return bare_error_result(error)


def _decode(
    instances: Any, parameters: Any, request: Request, description: Description
) -> tuple[Call, Encode]:
    instances = instances.tolist() if isinstance(instances, JsonArray) else instances
    check_instances(instances)
    signature, value = description.signatures[0], {"instances": instances}
    if parameters and (signature.takes != "request" or signature.reads_instances):
        value["parameters"] = parameters
    elif parameters:
        raise BadInput("this model's handler has no way to take parameters")
    try:
        # A graph accepts whole floats, and its values are too many to visit.
        whole = value if signature.takes == "tensors" else with_integers(value)
        body = json.dumps(whole, default=JsonArray.tolist).encode()
    except RecursionError:
        raise BadInput("the JSON is nested too deeply") from None
    return _decode_json(body, len(instances), request, description)


def _decode_json(body: bytes, count: int, request: Request, description: Description) -> tuple[Call, Encode]:
    """Decodes as /predict does. A model that writes its own reply must give `count` predictions."""
    inner = Request(body, [JSON_TYPE, *headers_for_bodies(request.headers)])
    call, encode = codec_named("native").decode(inner, description)
    call.may_stream = False
    return call, functools.partial(_encode, encode, count)


def _encode(encode: Encode, count: int, call: Call, answers: list[Any]) -> Result:
    """Encodes a JSON object of only the fields that Vertex AI passes on, to which the front adds more."""
    if call.signature.gives == "reply":
        for reply in answers:
            body_of(reply)
    result = encode(call, answers)
    if not call.signature.reads_instances:
        return result
    try:
        given = json.loads(result.body, parse_constant=str)
    except ValueError:
        given = result.body
    if not isinstance(given, dict) or not isinstance(given.get("predictions"), list):
        raise ModelError(f'the model must answer {{"predictions": [...]}}; it gave {preview(given)}')
    if len(given["predictions"]) != count:
        raise ModelError(f"the model gave {len(given['predictions'])} predictions for {count} instances")
    kept = {name: given[name] for name in ("predictions", "metadata") if name in given}
    return Result(200, [JSON_TYPE], json.dumps(kept).encode())


def _from_message(value: Any) -> Any:
    kind = value.WhichOneof("kind")
    if kind == "list_value":
        return list(map(_from_message, value.list_value.values))
    if kind == "struct_value":
        return {key: _from_message(item) for key, item in value.struct_value.fields.items()}
    return None if kind in (None, "null_value") else getattr(value, kind)


def _as_message(encode: Encode, call: Call, answers: list[Any]) -> Result:
    from google.protobuf import json_format

    from haizen.protocols.protos import vertex

    message = json_format.ParseDict(json.loads(encode(call, answers).body), vertex.PredictResponse())
    return Result(200, [], message.SerializeToString())
