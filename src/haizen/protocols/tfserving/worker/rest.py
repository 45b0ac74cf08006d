"""The bodies of TensorFlow Serving's REST API, which KServe v1 shares."""

from typing import Any

import numpy as np

from haizen.core.bare_graph import about_raw_input
from haizen.core.errors import BadInput, HaizenError
from haizen.core.messages import JSON_TYPE, Headers, Request, Result, Target, plain_error_result
from haizen.core.predictor import Call, Description, Signature
from haizen.core.tensors import Array, Tensors
from haizen.modalities.tensor.arrays import WrongType, is_raw_input, spelled_strings, to_tensors
from haizen.modalities.tensor.instances import as_rows, stacked
from haizen.modalities.tensor.signatures import default_signature
from haizen.modalities.tensor_view import signature_taking
from haizen.protocols.tfserving.common import find_signature
from haizen.protocols.tfserving.worker import examples
from haizen.protocols.tfserving.worker.other_models import decode_instances
from haizen.runtime.codec import Encode
from haizen.serialization.bounds import MAX_GRAPH_INSTANCES, check_count
from haizen.serialization.compression import inflated
from haizen.serialization.json_arrays import JsonArray
from haizen.serialization.json_bodies import parse_body
from haizen.serialization.json_writing import with_bare_nans, write_json
from haizen.serialization.progress import report_progress
from haizen.serialization.text import preview

_JSON_TYPES = {str: "String", dict: "Object", int: "Number", float: "Number", bool: "Bool"}
_TYPE_NAMES = {"float32": "float", "float64": "double", "float16": "half"}


class RestCodec:
    def decode(self, request: Request, description: Description) -> tuple[Call, Encode]:
        target = Target.of(request)
        body = inflated(request.body, request.headers, target.body_limit)
        if not body.strip():
            raise BadInput("JSON Parse error: The document is empty")
        try:
            value = parse_request(body, description)
        except BadInput as error:
            raise BadInput(f"JSON Parse error: {error}") from None
        return decode_value(value, target.method, description, request.headers)

    def encode_error(self, error: HaizenError) -> Result:
        return plain_error_result(error)


def parse_request(body: bytes, description: Description) -> Any:
    def is_tensor(keys: tuple[str, ...]) -> bool:
        is_bare = description.signatures[0].takes == "tensors"
        has_a_graph = any(each.takes == "tensors" for each in description.signatures)
        return (is_bare and not keys) or (has_a_graph and keys[:1] in (("instances",), ("inputs",)))

    return parse_body(body, is_tensor)


def decode_value(value: Any, method: str, description: Description, headers: Headers) -> tuple[Call, Encode]:
    if not isinstance(value, dict):
        raise BadInput(f"JSON Value: {preview(value)} Is not object")
    if not isinstance(name := value.get("signature_name") or "", str):
        raise BadInput(f"'signature_name' must be a string; got {preview(name)}")
    signature = find_signature(description, name, over_grpc=False)
    signature = signature if name else default_signature(description)
    if method in ("classify", "regress"):
        return _decode_examples(value, method, signature)
    if ("instances" in value) == ("inputs" in value):
        both = "Not formatted correctly expecting only one of 'instances' and 'inputs'"
        raise BadInput(
            both if "inputs" in value else f"Missing 'inputs' or 'instances' key; got {preview(value)}"
        )
    given = value["instances" if "instances" in value else "inputs"]
    has_rows = "instances" in value and not isinstance(given, JsonArray | np.ndarray)
    if has_rows and not (isinstance(given, list) and given):
        raise BadInput(f"Expecting 'instances' to be a list of at least one; got {preview(given)}")
    named = given[0] if has_rows else given
    signature = signature_taking(description, signature, named if isinstance(named, dict) else ())
    if signature.takes != "tensors":
        return decode_instances(value, signature, headers)
    if "instances" in value:
        return Call(signature, _read_rows(given, signature), {}), _encode_rows
    return Call(signature, [_read_columns(given, signature)], {}), _encode_columns


def _tensors(values: Any, signature: Signature) -> Tensors:
    try:
        return to_tensors(values, signature, is_strict=True)
    except WrongType as error:
        raise _in_its_words(error) from None


def _in_its_words(error: WrongType) -> BadInput:
    arrived, dtype = _JSON_TYPES.get(type(error.item), "Null"), error.spec.dtype
    return BadInput(
        f"key: {error.spec.name} JSON Value: {preview(error.item)} Type: {arrived} "
        f"is not of expected type: {_TYPE_NAMES.get(dtype, dtype)}"
    )


def _read_rows(instances: list[Any] | JsonArray | Array, signature: Signature) -> list[Tensors]:
    try:
        return [_tensors(each, signature) for each in stacked(instances, signature, is_strict=True)]
    except WrongType as error:  # Only a large array is converted as it is stacked.
        raise _in_its_words(error) from None
    except BadInput as error:
        if not isinstance(instances, list):
            raise
        together = error
    shapes = None
    for position, instance in enumerate(instances):
        report_progress()
        try:
            alone = {
                n: list(a.shape[1:])
                for n, a in _tensors(stacked([instance], signature)[0], signature).items()
            }
            if alone != (shapes := shapes or alone):
                raise BadInput(f"its shapes, {alone}, are not the first element's, {shapes}")
        except BadInput as error:
            raise BadInput(
                f"Failed to process element: {position} of 'instances' list. Error: {error}"
            ) from None
    raise together


def _read_columns(given: Any, signature: Signature) -> Tensors:
    if isinstance(given, dict) and given.keys() != {"b64"}:
        for spec in signature.inputs:
            if spec.name not in given and not spec.is_optional:
                missing = f"Missing named input: {spec.name} in 'inputs' object; got {preview(given)}"
                raise about_raw_input(BadInput(missing), is_raw_input(given))
    return _tensors(given, signature)


def _listed(name: str, array: Array) -> Any:
    return (spelled_strings(array, name.endswith("_bytes")) if array.dtype.hasobject else array).tolist()


def _reply(value: Any) -> Result:
    return Result(200, [JSON_TYPE], write_json(value, with_bare_nans))


def _encode_rows(call: Call, answers: list[Tensors]) -> Result:
    return _reply({"predictions": as_rows(answers, None if len(answers) == 1 else 1, _listed)})


def _encode_columns(call: Call, answers: list[Tensors]) -> Result:
    outputs = {name: _listed(name, a) if a.dtype.hasobject else a for name, a in answers[0].items()}
    return _reply({"outputs": next(iter(outputs.values())) if len(outputs) == 1 else outputs})


def _decode_examples(value: dict[str, Any], method: str, signature: Signature) -> tuple[Call, Encode]:
    if not isinstance(given := value.get("examples"), list):
        raise BadInput(f"{method} takes a list under 'examples'; got {preview(value)}")
    check_count(len(given), MAX_GRAPH_INSTANCES, "examples")
    context = examples.example_from_json(value.get("context", {}))
    call = examples.call_with_examples(signature, list(map(examples.example_from_json, given)), context)
    read = examples.classes_of if method == "classify" else examples.values_of
    return call, lambda call, answers: _reply({"results": read(call, answers, len(given))})
