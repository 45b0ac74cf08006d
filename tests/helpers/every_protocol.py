"""One way to ask any model, for each protocol. Each gives one output as plain lists, with strings as text."""

import base64
import functools
import json
from typing import Any, NamedTuple

import numpy as np
import tritonclient.grpc
import tritonclient.http
from aws_support import runtime
from tritonclient.utils import np_to_triton_dtype


class Case(NamedTuple):
    input: str
    rows: Any  # An array, or a list of strings or of files' bytes.
    output: str
    expected: Any

    @property
    def array(self):
        is_array = isinstance(self.rows, np.ndarray)
        return self.rows if is_array else np.array([_bytes(row) for row in self.rows], object)

    @property
    def instances(self):
        if isinstance(self.rows, np.ndarray):
            return self.rows.tolist()
        return [row if isinstance(row, str) else {"b64": base64.b64encode(row).decode()} for row in self.rows]

    def read_predictions(self, value):
        """A row is the output itself, an object that has it, or a list of classes."""
        if isinstance(value, dict):
            return base64.b64decode(value["b64"]).decode() if "b64" in value else value[self.output]
        return [self.read_predictions(each) for each in value] if isinstance(value, list) else value


def _bytes(row):
    return row.encode() if isinstance(row, str) else row


def _text(array):
    return np.vectorize(bytes.decode, [object])(array).tolist() if array.dtype.hasobject else array


def _json_route(template, clients, name, case):
    answer = clients.server.answer(json={"instances": case.instances}, path=template.format(name))
    return case.read_predictions(answer["predictions"])


def _columns(clients, name, case):
    answer = clients.server.answer(
        json={"inputs": {case.input: case.instances}}, path=f"/v1/models/{name}:predict"
    )
    return case.read_predictions(answer["outputs"])


def _tensorflow_grpc(clients, name, case):
    response = clients.tfs.ask(name, {case.input: case.array})
    return _text(clients.tfs.tf.make_ndarray(response.outputs[case.output]))


def _triton(module, clients, name, case):
    server, array = clients.server, case.array
    address = server.grpc_address if module is tritonclient.grpc else f"127.0.0.1:{server.port}"
    given = module.InferInput(case.input, list(array.shape), np_to_triton_dtype(array.dtype))
    with module.InferenceServerClient(address) as client:
        return _text(client.infer(name, [given.set_data_from_numpy(array)]).as_numpy(case.output))


def _raw_or_json(send, case):
    """These routes hand a handler the body as it is."""
    if case.input == "body":
        return [send(_bytes(row), "application/octet-stream").decode() for row in case.rows]
    answer = send(json.dumps({"instances": case.instances}), "application/json")
    return case.read_predictions(json.loads(answer)["predictions"])


def _boto3(clients, name, case):
    invoke = runtime(clients.server).invoke_endpoint
    return _raw_or_json(
        lambda body, kind: invoke(EndpointName=name, Body=body, ContentType=kind)["Body"].read(), case
    )


def _torchserve(clients, name, case):
    post = clients.server.post
    return _raw_or_json(
        lambda body, kind: post(body, f"/predictions/{name}", headers={"content-type": kind}).content, case
    )


PROTOCOLS = {
    "haizen": functools.partial(_json_route, "/predict/{}"),
    "torchserve": _torchserve,
    "tensorflow serving rows, kserve v1": functools.partial(_json_route, "/v1/models/{}:predict"),
    "tensorflow serving columns": _columns,
    "tensorflow serving grpc": _tensorflow_grpc,
    "open inference http": functools.partial(_triton, tritonclient.http),
    "open inference grpc": functools.partial(_triton, tritonclient.grpc),
    "sagemaker": _boto3,
}
