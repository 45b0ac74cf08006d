"""service_envelope: a request holds several of the handler's inputs, and its reply their outputs."""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

from haizen.core.errors import BadInput
from haizen.platforms.torchserve.messages import Envelope, HandlerSpec
from haizen.platforms.torchserve.worker.rows import Input
from haizen.serialization.bounds import check_if_empty
from haizen.serialization.json_bodies import parse_body
from haizen.serialization.text import decode_base64

_DATATYPES = {"b": "BOOL", "i": "INT", "u": "UINT", "f": "FP"}


class Opened(NamedTuple):
    inputs: list[Any]
    close: Callable[[list[Any]], Any]  # This turns the inputs' outputs into the reply's value.


def open_envelope(given: Input, spec: HandlerSpec) -> Opened:
    if spec.envelope is None:
        return Opened([given.row], _the_only_one)
    return _OPENERS[spec.envelope](given, spec)


def _the_only_one(outputs: list[Any]) -> Any:
    return outputs[0]


def _content(row: dict[str, Any]) -> Any:
    return row.get("data") or row.get("body") or row


def _listed(given: Input, key: str) -> tuple[dict[str, Any], list[Any]]:
    body = _content(given.row)
    if isinstance(body, bytearray | str):
        body = parse_body(body.encode() if isinstance(body, str) else bytes(body))
    if not isinstance(body, dict) or not isinstance(body.get(key), list):
        raise BadInput(f'this server\'s service_envelope takes JSON with a list named "{key}"')
    return body, body[key]


def _body(given: Input, spec: HandlerSpec) -> Opened:
    return Opened([_content(given.row)], _the_only_one)


def _json(given: Input, spec: HandlerSpec) -> Opened:
    inputs = [_unwrapped(each) for each in _listed(given, "instances")[1]]
    inputs = [
        {k: _unwrapped(v) for k, v in each.items()} if isinstance(each, dict) else each for each in inputs
    ]
    return Opened(inputs, lambda outputs: json.dumps({"predictions": outputs}))


def _unwrapped(value: Any) -> Any:
    is_encoded = isinstance(value, dict) and value.keys() == {"b64"} and isinstance(value["b64"], str)
    return decode_base64(value["b64"]) if is_encoded else value


def _kserve(given: Input, spec: HandlerSpec) -> Opened:
    key = "explanations" if given.headers.get("explain") == "True" else "predictions"
    return Opened(_listed(given, "instances")[1], lambda outputs: {key: outputs})


def _kserve_v2(given: Input, spec: HandlerSpec) -> Opened:
    import numpy as np

    body, tensors = _listed(given, "inputs")
    inputs = []
    for tensor in tensors:
        if tensor["datatype"] == "BYTES":
            inputs.append(tensor | {"data": tensor["data"][0]})
        else:
            array = np.reshape(tensor["data"], tensor["shape"])
            check_if_empty("an input", array.shape)
            inputs.append(tensor | {"data": array.tolist()})

    def describe(position: int, output: Any) -> dict[str, Any]:
        array = np.ravel(output)
        datatype = _DATATYPES.get(array.dtype.kind, "BYTES")
        return {
            "name": tensors[position].get("name", "") if position < len(tensors) else f"output-{position}",
            "datatype": datatype if datatype in ("BOOL", "BYTES") else f"{datatype}{8 * array.itemsize}",
            "data": array.tolist(),
            "shape": [array.size],
        }

    model = spec.manifest["model"]
    head = {
        "id": body.get("id") or given.request_id,
        "model_name": model.get("modelName", spec.name),
        "model_version": model.get("modelVersion", "1.0"),
    }
    return Opened(
        inputs, lambda outputs: head | {"outputs": [describe(*each) for each in enumerate(outputs)]}
    )


_OPENERS: dict[Envelope, Callable[[Input, HandlerSpec], Opened]] = {
    "body": _body,
    "json": _json,
    "kserve": _kserve,
    "kservev2": _kserve_v2,
}
