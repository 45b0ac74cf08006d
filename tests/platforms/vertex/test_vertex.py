"""Vertex AI: as its container, as its service, and the code that people wrote for it."""

import base64
import io
import json

import grpc
import numpy as np
import pytest
from google.api import httpbody_pb2
from google.api_core import exceptions
from google.cloud import aiplatform_v1 as v1
from google.cloud.aiplatform_v1.services.prediction_service.transports import PredictionServiceGrpcTransport
from google.oauth2.credentials import Credentials
from managed import managed, model, with_only_loopback
from models import inverter, save_graph
from PIL import Image
from support import error_line, is_gone, library, message_of, serve, wait_until

PARENT = "projects/p/locations/l"
PROGRAM = """
    import os, subprocess, sys, time
    from flask import Flask, request

    app, started = Flask(__name__), time.time()
    subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])

    @app.get(os.environ["AIP_HEALTH_ROUTE"])
    def health():
        return "", 200 if time.time() > started + 0.5 else 503

    @app.post(os.environ["AIP_PREDICT_ROUTE"])
    def predict():
        body = request.get_json()
        if body["instances"] == ["die"]:
            os._exit(3)
        if body["instances"] == ["refuse"]:
            return {"detail": "no"}, 422
        if body["instances"] == ["busy"]:
            return "down", 503
        seen = [os.environ.get("WORD"), body.get("parameters"), request.headers.get("authorization")]
        return {"predictions": [[each, *seen] for each in body["instances"] if each != "skip"]}

    app.run("127.0.0.1", int(os.environ.get("FIXED_PORT") or os.environ["AIP_HTTP_PORT"]))
"""
ROUTINE = """
    from google.cloud.aiplatform.prediction.predictor import Predictor
    from google.cloud.aiplatform.utils import prediction_utils

    class Scaler(Predictor):
        def __init__(self):
            return

        def load(self, artifacts_uri):
            prediction_utils.download_model_artifacts(artifacts_uri)
            self._factor = int(open("factor.txt").read())

        def preprocess(self, prediction_input):
            return prediction_input["instances"]

        def predict(self, instances):
            return [each * self._factor for each in instances]

        def postprocess(self, prediction_results):
            return {"predictions": prediction_results}
"""


def clients_of(server, key):
    options = {
        "transport": "rest",
        "credentials": Credentials(key),
        "client_options": {"api_endpoint": server.url},
    }
    return [
        getattr(v1, f"{kind}ServiceClient")(**options) for kind in ("Model", "Endpoint", "Prediction", "Job")
    ]


@pytest.mark.slow
def test_the_tutorial(tmp_path, photos):
    library("torch")
    with_only_loopback("vertex_tutorial.py", tmp_path, photos[0])


def test_as_a_container(tmp_path):
    graph = "(int64[N, 2] x) => (int64[N, 2] y) { y = Add(x, x) }"
    env = {"AIP_STORAGE_URI": str(save_graph(tmp_path / "m/model.onnx", graph).parent), "AIP_HTTP_PORT": "1"}
    named = env | {"AIP_HEALTH_ROUTE": "/healthcheck", "AIP_PREDICT_ROUTE": "/predict"}
    with serve("--host", "127.0.0.1", env=named, until="/healthcheck") as server:
        assert server.answer(json={"instances": [[1.0, 2.0]], "parameters": {}}) == {"predictions": [[2, 4]]}
        assert server.answer(json={"inputs": [[1, 2]]}) == {
            "outputs": {"y": [[2, 4]]}
        }  # As rawPredict sends it.
        refused = server.post(json={"instances": [[1.5, 2]]}).json()["error"]
        assert (refused["code"], refused["status"]) == (400, "INVALID_ARGUMENT")
        line = error_line("serve", "--host", "127.0.0.1", env=named | {"AIP_HTTP_PORT": str(server.port)})
        assert f"port {server.port} on 127.0.0.1 is already in use" in line
    default = "/v1/endpoints/7/deployedModels/8"
    with serve(
        "--host", "127.0.0.1", env=env | {"AIP_ENDPOINT_ID": "7", "AIP_DEPLOYED_MODEL_ID": "8"}, until=default
    ) as server:
        assert server.answer(json={"instances": [[1, 2]]}, path=f"{default}:predict") == {
            "predictions": [[2, 4]]
        }
    assert "AIP_HTTP_PORT must be a whole number" in error_line("serve", env=env | {"AIP_HTTP_PORT": "http"})


def test_the_generated_clients_manage_predict_and_survive_a_kill(tmp_path):
    first = model(tmp_path / "a", "def predict(x: int, times: int = 1):\n    return {'y': x * times}")
    second = model(
        tmp_path / "b", "import time\ntime.sleep(1)\ndef predict(x: int, times: int = 1):\n    return -x"
    )
    with managed(tmp_path / "home", env={"HAIZEN_API_KEY": "sesame"}) as server:
        models, endpoints, _, _ = clients_of(server, "sesame")
        uploaded = [
            models.upload_model(parent=PARENT, model={"display_name": name, "artifact_uri": str(file)})
            .result()
            .model
            for name, file in (("first", first), ("second", second), ("absent", tmp_path / "absent.py"))
        ]
        name = (
            endpoints.create_endpoint(parent=PARENT, endpoint={"display_name": "E"}, endpoint_id="e")
            .result()
            .name
        )
        deployed = endpoints.deploy_model(
            endpoint=name, deployed_model={"model": uploaded[0]}, traffic_split={"0": 100}
        )
        assert deployed.result().deployed_model.id == "1"
        for call, kind, message in (
            (
                lambda: endpoints.deploy_model(
                    endpoint=name, deployed_model={"model": uploaded[1]}, traffic_split={"0": 50}
                ),
                exceptions.BadRequest,
                "add up to 50",
            ),
            (
                lambda: endpoints.deploy_model(endpoint=name, deployed_model={"model": uploaded[2]}).result(),
                exceptions.FailedPrecondition,
                "no such file",
            ),
            (
                lambda: models.upload_model(
                    parent=PARENT, model={"display_name": "x", "container_spec": {"image_uri": "gcr.io/x"}}
                ),
                exceptions.BadRequest,
                "runs no container image",
            ),
            (lambda: models.delete_model(name=uploaded[0]), exceptions.BadRequest, "undeploy it first"),
            (
                lambda: models.list_models({"parent": PARENT, "filter": "create_time>0"}),
                exceptions.BadRequest,
                "a filter can",
            ),
            (lambda: endpoints.delete_endpoint(name=name), exceptions.BadRequest, "undeploy them first"),
            (lambda: endpoints.get_endpoint(name=f"{name}x"), exceptions.NotFound, "did you mean 'e'"),
        ):
            with pytest.raises(kind, match=message):
                call()
        assert [
            each.name for each in models.list_models({"parent": PARENT, "filter": 'display_name="second"'})
        ] == [uploaded[1]]
        split = {"0": 25, "1": 75}
        pending = endpoints.deploy_model(
            endpoint=name, deployed_model={"model": uploaded[1]}, traffic_split=split
        )

    with managed(tmp_path / "home", env={"HAIZEN_API_KEY": "sesame"}, grpc=True) as server:
        _, endpoints, rest, jobs = clients_of(server, "sesame")
        headers = {"authorization": "Bearer sesame"}
        wait_until(lambda: server.get(f"/v1/{pending.operation.name}", headers=headers).json()["done"])
        assert endpoints.get_endpoint(name=name).traffic_split == {"1": 75, "2": 25}
        with pytest.raises(exceptions.BadRequest, match="has traffic"):
            endpoints.undeploy_model({"endpoint": name, "deployed_model_id": "2"})
        endpoints.undeploy_model(endpoint=name, deployed_model_id="2", traffic_split={"1": 100}).result()

        transport = PredictionServiceGrpcTransport(channel=grpc.insecure_channel(server.grpc_address))
        for client in (rest, v1.PredictionServiceClient(transport=transport)):
            request = v1.PredictRequest.from_json(
                json.dumps({"endpoint": name, "instances": [1, 2], "parameters": {"times": 3}})
            )
            answer = client.predict(request)
            assert [dict(each) for each in answer.predictions] == [{"y": 3}, {"y": 6}]
            assert (answer.deployed_model_id, answer.model, answer.model_display_name) == (
                "1",
                uploaded[0],
                "first",
            )
            raw = client.raw_predict(
                endpoint=name, http_body=httpbody_pb2.HttpBody(content_type="application/json", data=b"4")
            )
            assert (raw.content_type, json.loads(raw.data)) == ("application/json", {"y": 4})
            for call in (
                lambda client=client: client.predict(endpoint=name, instances=["x"]),
                lambda client=client: client.raw_predict(
                    endpoint=name, http_body=httpbody_pb2.HttpBody(data=b"x")
                ),
            ):
                with pytest.raises(exceptions.BadRequest, match=r"x: .*(int|JSON)"):
                    call()
        plain = server.post("4", f"/v1/{name}:rawPredict")
        assert (plain.json(), plain.headers["x-vertex-ai-deployed-model-id"]) == ({"y": 4}, "1")

        (tmp_path / "in.jsonl").write_text('{"id": "a", "x": 1}\n{"x": 2}\n')
        job = jobs.create_batch_prediction_job(
            parent=PARENT,
            batch_prediction_job={
                "model": uploaded[0],
                "input_config": {
                    "instances_format": "jsonl",
                    "gcs_source": {"uris": [f"{tmp_path}/in.jsonl"]},
                },
                "output_config": {
                    "predictions_format": "jsonl",
                    "gcs_destination": {"output_uri_prefix": f"{tmp_path}/out"},
                },
                "instance_config": {"key_field": "id"},
            },
        )
        wait_until(
            lambda: jobs.get_batch_prediction_job(name=job.name).state == v1.JobState.JOB_STATE_SUCCEEDED
        )
        errors, results = (
            json.loads(path.read_text()) for path in sorted(tmp_path.glob("out/*/prediction.*"))
        )
        assert results == {"key": "a", "prediction": {"y": 1}}
        assert errors["error"] == {"code": 3, "message": "the instance has no field 'id'"}
        assert server.get(f"/v1/{uploaded[0]}").json()["error"]["status"] == "UNAUTHENTICATED"


def test_a_jobs_parameters_keep_their_whole_numbers_at_any_depth(tmp_path):
    file = model(tmp_path / "m", "def predict(x: float, sizes=()):\n    return repr(sizes)\n")
    (tmp_path / "in.jsonl").write_text("1\n")
    with managed(tmp_path / "home") as server:
        server.client.headers["authorization"] = f"Bearer {server.api.create_key('k', manage=True)['key']}"
        upload = {"modelId": "m", "model": {"displayName": "m", "artifactUri": str(file)}}
        server.answer(json=upload, path=f"/v1/{PARENT}/models:upload")
        job = {
            "model": "m",
            "modelParameters": {"sizes": [2.0, 0.5]},
            "inputConfig": {"instancesFormat": "jsonl", "gcsSource": {"uris": [f"{tmp_path}/in.jsonl"]}},
            "outputConfig": {"gcsDestination": {"outputUriPrefix": f"{tmp_path}/out"}},
        }
        name = server.answer(json=job, path=f"/v1/{PARENT}/batchPredictionJobs")["name"]
        assert server.api.wait_for_job(name.rpartition("/")[2])["state"] == "succeeded"
    (results,) = tmp_path.glob("out/*/prediction.results*")
    assert json.loads(results.read_text())["prediction"] == "[2, 0.5]"


def test_a_users_program_gets_keys_splits_jobs_and_metrics(tmp_path):
    folder, body = (
        model(tmp_path / "app", PROGRAM, "app.py").parent,
        {"instances": [1], "parameters": {"a": 2}},
    )
    with managed(
        tmp_path / "home", f"p={folder}", "--command", "python app.py", "--env", "WORD=one"
    ) as server:
        server.expects_tracebacks = True
        vertex = f"/v1/{PARENT}/endpoints/p:predict"
        server.client.headers["authorization"] = f"Bearer {server.api.create_key('k')['key']}"
        for path in ("/predict", "/v1/models/p:predict", "/invocations", vertex):
            assert server.answer(json=body, path=path)["predictions"] == [[1, "one", {"a": 2}, None]]
        assert server.post(json={"instances": ["refuse"]}).json() == {"detail": "no"}
        assert (
            "1 predictions for 2 instances" in server.post(json={"instances": [1, "skip"]}, path=vertex).text
        )
        assert "a worker was lost" in message_of(server.post(json={"instances": ["die"]}), 500)

        own_port = {"WORD": "two", "FIXED_PORT": "0"}
        server.api.deploy("p", folder, command="python app.py", health_route="/up", env=own_port, weight=50)
        assert {server.answer(json=body)["predictions"][0][1] for _ in range(6)} == {"one", "two"}
        assert server.metric("haizen_version_requests_total", version="2") == 3
        (tmp_path / "in").mkdir()
        (tmp_path / "in/a").write_text("hi")
        server.run("batch", "p@2", tmp_path / "in", "-o", tmp_path / "out.jsonl", "--on-server")
        assert json.loads((tmp_path / "out.jsonl").read_text())["prediction"][:2] == [{"b64": "aGk="}, "two"]
        (tmp_path / "busy.jsonl").write_text('"busy"\n')  # That is no fault of the record's.
        line = server.refusal(
            "batch", "p", tmp_path / "busy.jsonl", "-o", tmp_path / "b.jsonl", "--on-server"
        )
        assert "the program is not ready: down" in line

        for command, message in (
            ("absent-program", "cannot run 'absent-program'"),
            ("python -c 'exit(4)'", "exited with status 4 before it was healthy"),
            ("sleep 600", "not healthy within 1 s (start_timeout): it listens on no port"),
        ):
            assert message in server.refusal(
                "deploy", f"p={folder}", "--command", command, "--start-timeout", 1
            )
        started = server.children()
        assert sum("time.sleep(600)" in " ".join(each.cmdline()) for each in started) == 2
    wait_until(lambda: all(map(is_gone, started)))


def test_a_custom_prediction_routine_loads_unchanged(tmp_path):
    file = model(tmp_path / "code", ROUTINE, "predictor.py")
    (tmp_path / "artifacts").mkdir()
    for folder, factor in (("code", "2"), ("artifacts", "3")):
        (tmp_path / folder / "factor.txt").write_text(factor)
    with serve(file) as server:
        server.expects_tracebacks = True
        assert server.answer('{"instances": [1, 2]}') == {"predictions": [2, 4]}
        assert server.post("<", headers={"content-type": "text/xml"}).status_code == 400
        failed = server.post(json={})
        assert (failed.status_code, "KeyError" in failed.json()["detail"]) == (500, True)
    env = {"PREDICTOR_MODULE": "predictor", "PREDICTOR_CLASS": "Scaler", "AIP_PREDICT_ROUTE": "/p"}
    with serve(
        "--host", "127.0.0.1", env=env | {"AIP_STORAGE_URI": str(tmp_path / "artifacts")}, cwd=file.parent
    ) as server:
        assert server.answer(json={"instances": [1]}, path="/p") == {"predictions": [3]}


def test_a_picture_of_any_size_comes_back_at_that_size(tmp_path):
    # It halves and doubles twice, so its sides must be multiples of 4, and it then doubles once more.
    text = """(float[N, 3, H, W] x) => (float[N, 3, A, B] y) {
        small = AveragePool<kernel_shape = [4, 4], strides = [4, 4]>(x)
        y = Resize<mode = "nearest">(small, , scales)
    }"""
    sources = [
        f"plain={inverter(tmp_path / 'a.onnx')}",
        f"fixed={inverter(tmp_path / 'b.onnx', '32, 48')}",
        f"blocks={save_graph(tmp_path / 'c.onnx', text, scales=np.float32([1, 1, 8, 8]))}",
    ]
    noise = np.random.default_rng(0).integers(0, 256, (37, 53, 3), np.uint8)

    def saved(picture, form="PNG", **options):
        picture.save(stream := io.BytesIO(), form, **options)
        return stream.getvalue()

    def painted(name, data, **options):
        response = server.post(data, f"/predict/{name}", **options)
        assert response.status_code == 200, response.text
        return Image.open(io.BytesIO(response.content)), response.headers

    with serve(
        *sources, "--task", "image-to-image", "--pixel-range", "-1,1", "--max-megapixels", 0.1
    ) as server:
        assert np.array_equal(painted("plain", saved(Image.fromarray(noise)))[0], 255 - noise)
        for size in ((1, 1), (53, 37), (3, 900), (1000, 400)):
            for name, scale, colour in (
                ("plain", 1, (245, 235, 225)),
                ("fixed", 1, (245, 235, 225)),
                ("blocks", 2, (10, 20, 30)),
            ):
                picture, headers = painted(name, saved(Image.new("RGB", size, (10, 20, 30))))
                assert picture.getcolors() == [(size[0] * size[1] * scale**2, colour)]
                assert picture.width == size[0] * scale
                assert ("x-haizen-resized" in headers) == (name == "fixed" or size == (1000, 400))
        (exif := Image.Exif())[0x0112] = 6
        picture, headers = painted("plain", saved(Image.fromarray(noise), "JPEG", exif=exif))
        assert (picture.size, headers["content-type"]) == ((37, 53), "image/jpeg")
        assert painted("plain", saved(Image.fromarray(noise)), params={"format": "webp"})[0].format == "WEBP"
        encoded = {"b64": base64.b64encode(saved(Image.fromarray(noise))).decode()}
        for answer in (
            server.answer(json=encoded, path="/predict/plain"),
            *server.answer(json={"instances": [encoded]}, path="/predict/plain")["predictions"],
            *server.answer(json={"instances": [encoded]}, path="/v1/models/plain:predict")["predictions"],
        ):
            assert np.array_equal(Image.open(io.BytesIO(base64.b64decode(answer["b64"]))), 255 - noise)
        assert "not an image" in message_of(server.post("words", "/predict/plain"), 415)
    rows = save_graph(tmp_path / "d.onnx", "(float[N, 2] x) => (float[N, 2] y) { y = Neg(x) }")
    assert "needs one float32 input of [N, 3, H, W]" in error_line(
        "serve", rows, "--task", "image-to-image", "--port", 0
    )
