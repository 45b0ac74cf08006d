"""A reply says which texts were cut, whichever route asked."""

import json

import grpc
import numpy as np
import pytest
import tritonclient.grpc
from aws_support import runtime
from models import tiny_text_classifier
from support import serve

from haizen.protocols.protos import serving, vertex

TEXTS = ["bad " * 50, "good", "good " * 50]
NAME, NOTICE = "x-haizen-truncated", "40 tokens; instances=0,2"
ENDPOINT = "projects/p/locations/l/endpoints/{}"
INFERENCE = {"inputs": [{"name": "text", "datatype": "BYTES", "shape": [3], "data": TEXTS}]}

every_model = pytest.mark.parametrize("model", ["text", "flow"])


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("notices")
    text = tiny_text_classifier(tmp_path_factory.mktemp("text"))
    (folder / "flow.yaml").write_text(f"inputs: {{text: text}}\nsteps:\n  mood: {{source: {text}}}\n")
    with serve(f"text={text}", f"flow={folder / 'flow.yaml'}", grpc=True) as running:
        yield running


@every_model
@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/predict/{}", {"instances": TEXTS}),
        ("/predictions/{}", {"instances": TEXTS}),
        ("/v1/models/{}:predict", {"instances": TEXTS}),
        ("/v1/models/{}:predict", {"inputs": {"text": TEXTS}}),
        ("/v2/models/{}/infer", INFERENCE),
        (f"/v1/{ENDPOINT}:predict", {"instances": TEXTS}),
        (f"/v1/{ENDPOINT}:rawPredict", {"instances": TEXTS}),
    ],
)
def test_over_http(server, model, path, body):
    assert server.post(json=body, path=path.format(model)).headers[NAME] == NOTICE


def test_in_a_form(server):
    assert server.post(data={"text": TEXTS}, path="/predict/text").headers[NAME] == NOTICE
    assert NAME not in server.post(data={"text": "good"}, path="/predict/text").headers


@every_model
def test_through_boto3(server, model):
    body = json.dumps({"instances": TEXTS})
    reply = runtime(server).invoke_endpoint(EndpointName=model, Body=body, ContentType="application/json")
    assert reply["ResponseMetadata"]["HTTPHeaders"][NAME] == NOTICE


@every_model
def test_in_grpc_trailers(server, model):
    tensor = {
        "dtype": "DT_STRING",
        "tensor_shape": {"dim": [{"size": 3}]},
        "string_val": map(str.encode, TEXTS),
    }
    endpoint, service = ENDPOINT.format(model), "/google.cloud.aiplatform.v1.PredictionService"
    body = {"content_type": "application/json", "data": json.dumps({"instances": TEXTS}).encode()}
    messages = {
        "/tensorflow.serving.PredictionService/Predict": serving.PredictRequest(
            model_spec={"name": model}, inputs={"text": tensor}
        ),
        f"{service}/Predict": vertex.PredictRequest(
            endpoint=endpoint, instances=[{"string_value": each} for each in TEXTS]
        ),
        f"{service}/RawPredict": vertex.RawPredictRequest(endpoint=endpoint, http_body=body),
    }
    with grpc.insecure_channel(server.grpc_address) as channel:
        for method, message in messages.items():
            _, call = channel.unary_unary(method).with_call(message.SerializeToString())
            assert dict(call.trailing_metadata())[NAME] == NOTICE, method


@every_model
def test_in_open_inferences_parameters(server, model):
    given = tritonclient.grpc.InferInput("text", [3], "BYTES").set_data_from_numpy(np.array(TEXTS, object))
    with tritonclient.grpc.InferenceServerClient(server.grpc_address) as client:
        assert client.infer(model, [given]).get_response().parameters["truncated"].string_param == NOTICE
    assert server.answer(json=INFERENCE, path=f"/v2/models/{model}/infer")["parameters"] == {
        "truncated": NOTICE
    }


def test_on_the_routes_of_a_lone_model(tmp_path):
    with serve(tiny_text_classifier(tmp_path)) as alone:
        assert alone.post(json=[{"text": each} for each in TEXTS], path="/raw/json").headers[NAME] == NOTICE
        lines, kind = "\n".join(map(json.dumps, TEXTS)), {"content-type": "application/jsonlines"}
        assert alone.post(lines, "/invocations", headers=kind).headers[NAME] == NOTICE
