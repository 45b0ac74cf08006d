"""TensorFlow's formats, TensorFlow Serving's real client, and every kind of model on every protocol.

They share one server, since each TensorFlow model takes long to start.
"""

import base64
import gzip
import json
import math
import shutil
import subprocess
import sys
from types import SimpleNamespace

import grpc
import numpy as np
import pytest
from aws_support import pack
from every_protocol import PROTOCOLS, Case
from models import doubler, tiny_text_classifier
from support import (
    HELPERS,
    ROOT,
    compile_report,
    error_line,
    library,
    plain_message_of,
    predictions,
    serve,
    succeed,
)
from torchserve_support import archive

pytestmark = pytest.mark.slow

KEY = [("authorization", "Bearer sesame")]
HANDLERS = """
import json
import grpc, requests

def input_handler(data, context):
    if context.request_content_type == "application/x-context":
        call = context.channel.unary_unary("/tensorflow.serving.ModelService/GetModelStatus")
        status = requests.get(context.rest_uri.partition(":predict")[0]).json()["model_version_status"]
        with grpc.insecure_channel(f"localhost:{context.grpc_port}") as own:
            grpc.channel_ready_future(own).result(10)
        told = context._replace(channel=len(call(b"\\n\\x07\\n\\x05three")), rest_uri=status, grpc_port=None)
        raise ValueError(json.dumps(told))
    return json.dumps({"instances": json.loads(data.read())})

def output_handler(response, context):
    return json.dumps([response.status_code, response.json()]), context.accept_header
"""


@pytest.fixture(scope="module")
def made(tmp_path_factory, saved_models):
    folder = tmp_path_factory.mktemp("tensorflow")
    builder = HELPERS / "tensorflow_models.py"
    subprocess.run([sys.executable, builder, "small", folder], check=True, capture_output=True)
    return SimpleNamespace(folder=folder, **json.loads((folder / "expected.json").read_text()))


@pytest.fixture(scope="module")
def server(made, saved_models, classifier):
    folder, three = made.folder, saved_models / "half_plus_three/00000123"
    (folder / "shout.py").write_text("def predict(text: str):\n    return text.upper()")
    (folder / "reverse.py").write_text(
        "def handle(rows, context):\n    return rows and [bytes(rows[0]['body'][::-1], 'utf-8') if "
        "isinstance(rows[0]['body'], str) else bytes(rows[0]['body'][::-1])]"
    )
    size = (
        "def model_fn(folder): ...\ndef transform_fn(m, body, *_): return f'{len(body)} bytes', 'text/plain'"
    )
    sources = {
        "two": saved_models / "half_plus_two_cpu",
        "two_tf2": saved_models / "half_plus_two_tf2_cpu",
        "plain": pack(folder / "plain.tar.gz", {"half_plus_three/00000123": three}),
        "handled": pack(folder / "h.tar.gz", {"x/three/7": three, "x/three/code/inference.py": HANDLERS}),
        **{name: folder / name for name in ("photos", "assorted")},
        **{suffix: folder / f"dense.{suffix}" for suffix in ("keras", "h5", "pb", "tflite")},
        "onnx": doubler(folder / "double.onnx"),
        "image": classifier,
        "text": tiny_text_classifier(folder / "text"),
        "function": folder / "shout.py",
        "torchserve": archive(folder, "reverse", folder / "reverse.py"),
        "toolkit": pack(folder / "size.tar.gz", {"code/inference.py": size}),
    }
    named = (f"{name}={source}" for name, source in sources.items())
    with serve(*named, grpc=True, env={"HAIZEN_API_KEY": "sesame"}) as running:
        yield running
        running.expects_tracebacks = True


@pytest.fixture(scope="module")
def tfs(server):
    """TensorFlow Serving's own client."""
    tf = library("tensorflow")
    names = "classification get_model_metadata get_model_status inference model_management predict regression"
    api = {name: library(f"tensorflow_serving.apis.{name}_pb2") for name in names.split()}
    services = (
        library(f"tensorflow_serving.apis.{name}_service_pb2_grpc") for name in ("prediction", "model")
    )
    with grpc.insecure_channel(server.grpc_address) as channel:
        stub = next(services).PredictionServiceStub(channel)

        def ask(name, inputs, signature="", **fields):
            protos = {
                k: v if hasattr(v, "tensor_shape") else tf.make_tensor_proto(v) for k, v in inputs.items()
            }
            spec = {"name": name, "signature_name": signature} | fields.pop("spec", {})
            return stub.Predict(api["predict"].PredictRequest(model_spec=spec, inputs=protos, **fields), 60)

        yield SimpleNamespace(
            tf=tf, stub=stub, models=next(services).ModelServiceStub(channel), ask=ask, **api
        )


def rest(server, name, method="predict", **body):
    return server.answer(json.dumps(body), path=f"/v1/models/{name}:{method}")


@pytest.fixture(scope="module")
def cases(server, made):
    photo, rows = (made.folder / "photo.jpg").read_bytes(), np.float32(made.rows)
    x, best = np.float32([1, 2, 5]), server.answer(photo, "/predict/image")
    return {
        "two": Case("x", x[:, None], "y", x[:, None] / 2 + 2),
        "two_tf2": Case("x", x, "y", x / 2 + 2),
        "plain": Case("x", x, "y", x / 2 + 3),
        "photos": Case("files", [photo], "labels", [made.labels]),
        **{name: Case("row", rows, "scores", np.float32(made.scores)) for name in ("keras", "h5")},
        "pb": Case("row", rows, "Identity", np.float32(made.scores)),
        "tflite": Case("row", rows, "output_0", np.float32(made.scores)),
        "onnx": Case("x", np.float32([[1, 2]]), "y", np.float32([[2, 4]])),
        "image": Case("image", [photo], "label", [[each["label"] for each in best]]),
        "text": Case("text", ["good film"], "label", [["glad", "sad"]]),
        "function": Case("text", ["héllo"], "output", ["HÉLLO"]),
        "torchserve": Case("body", ["abc"], "body", ["cba"]),
        "toolkit": Case("body", ["abc"], "body", ["3 bytes"]),
    }


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_every_format_answers_on_every_protocol(server, tfs, cases, protocol):
    for name, case in cases.items():
        found = PROTOCOLS[protocol](SimpleNamespace(server=server, tfs=tfs), name, case)
        if isinstance(case.expected, np.ndarray):
            np.testing.assert_allclose(found, case.expected, atol=1e-5, err_msg=name)
        else:
            assert found == case.expected, name


def test_a_task_offers_its_bare_graph_too(server, tfs):
    (given,) = server.get("/v2/models/text:graph").json()["outputs"]
    assert given == {"name": "logits", "datatype": "FP32", "shape": [-1, 2]}
    tokens = {"input_ids": np.int64([[2, 2]]), "attention_mask": np.int64([[1, 1]])}
    assert tfs.ask("text", tokens).outputs["logits"].float_val == [0, 2]
    assert rest(server, "text", inputs={k: v.tolist() for k, v in tokens.items()}) == {"outputs": [[0, 2]]}


def test_an_engine_that_loses_an_input_is_caught(server, saved_models, tmp_path):
    library("openvino")
    candidates, _ = compile_report(saved_models / "half_plus_two_tf2_cpu", "-o", tmp_path / "m.haizen")
    assert candidates["openvino float32"]["outcome"] == "failed"
    assert candidates["openvino float32"]["reason"] == "its signature differs: it has no input 'x'"
    assert candidates["tensorflow reference"]["outcome"] == "chosen"


def test_the_numeric_middle_is_cut_out_and_its_bundle_travels(server, made, tmp_path):
    candidates, _ = compile_report(made.folder / "photos", "-o", bundle := tmp_path / "m.haizen")
    others = [each for name, each in candidates.items() if not name.startswith("tensorflow")]
    assert others and all(
        each["outcome"] in ("chosen", "passed") and each["build"]["wiring"] for each in others
    )
    encoded = base64.b64encode((made.folder / "photo.jpg").read_bytes()).decode()
    (tmp_path / "body.json").write_text(json.dumps({"instances": [{"b64": encoded}]}))
    ((answer,),) = (each["predictions"] for each in predictions(bundle, tmp_path / "body.json"))
    assert answer == {"labels": made.labels, "confidences": pytest.approx(made.confidences, abs=1e-5)}
    broken = server.post(json={"instances": ["no photo"]}, path="/v1/models/photos:predict")
    assert "the model refused this input" in plain_message_of(broken, 400)


def test_every_signature_shares_the_models_state_and_its_assets(server):
    assert rest(server, "assorted", instances=[1]) == {"predictions": [1]}
    assert rest(server, "assorted", signature_name="add", inputs=[2, 3]) == {"outputs": 5}
    assert rest(server, "assorted", instances=[1]) == {"predictions": [6]}
    assert rest(server, "assorted", signature_name="look_up", instances=["blue", "x"]) == {
        "predictions": [2, -1]
    }
    assert rest(server, "two_tf2", inputs={}) == {"outputs": [2]}  # Its x has a default.


def test_strings_are_bytes(server, tfs):
    answer = rest(server, "assorted", signature_name="echo", inputs=["é", {"b64": "/wA="}])["outputs"]
    assert answer == {"text": ["é", {"b64": "/wA="}], "same_bytes": [{"b64": "w6k="}, {"b64": "/wA="}]}
    assert tfs.ask("assorted", {"x": [b"\xff\0"]}, "echo").outputs["text"].string_val == [b"\xff\0"]


def test_every_type_round_trips_in_its_typed_list(server, tfs):
    floats = [0.1, 1e-45, 3.4028235e38, math.inf, math.nan]
    arrays = {
        "bool": np.array([True, False]),
        "uint8": np.uint8([0, 255]),
        "int16": np.int16([-32768, 1]),
        "int64": np.int64([2**63 - 1, -1]),
        "uint64": np.uint64([2**64 - 1, 0]),
        "float16": np.float16([0.1, 65504]),
        "float32": np.float32(floats),
        "float64": np.float64([1 / 3, 5e-324]),
        "string": np.array([b"a"], object),
    }
    response = tfs.ask("assorted", arrays, "types")
    assert not any(proto.tensor_content for proto in response.outputs.values())
    echoed = tfs.ask("assorted", dict(response.outputs), "types")  # Typed lists in, too.
    listed = {name: ["a"] if name == "string" else array.tolist() for name, array in arrays.items()}
    over_rest = rest(server, "assorted", signature_name="types", inputs=listed)["outputs"]
    assert json.dumps(over_rest, sort_keys=True) == json.dumps(listed, sort_keys=True)
    for name, array in arrays.items():
        np.testing.assert_array_equal(tfs.tf.make_ndarray(echoed.outputs[name]), array, strict=True)


def test_one_value_fills_a_shape_within_the_body_limit(tfs):
    response = tfs.ask("plain", {"x": tfs.tf.make_tensor_proto(4.0, shape=[3])})
    assert response.outputs["y"].float_val == [5, 5, 5]
    spec = response.model_spec
    assert (spec.name, spec.version.value, spec.signature_name) == ("plain", 123, "serving_default")
    huge = tfs.tf.make_tensor_proto(4.0, shape=[1])
    huge.tensor_shape.dim[0].size = 10**9
    with pytest.raises(grpc.RpcError, match="the limit is 100 MB"):
        tfs.ask("plain", {"x": huge})


@pytest.mark.parametrize("name", ["two", "two_tf2"])
def test_classify_and_regress(server, tfs, name):
    assert rest(server, name, "regress", signature_name="regress_x_to_y2", examples=[{"x": 2.0}]) == {
        "results": [4]
    }
    classified = rest(
        server, name, "classify", signature_name="classify_x_to_y", context={"x": 2.0}, examples=[{}]
    )
    assert classified == {"results": [[["", 3]]]}

    given = {"example_list": {"examples": [{"features": {"feature": {"x": {"float_list": {"value": [2]}}}}}]}}
    specs = {each: {"name": name, "signature_name": f"{each}_x_to_y"} for each in ("regress", "classify")}
    regressed = tfs.stub.Regress(tfs.regression.RegressionRequest(model_spec=specs["regress"], input=given))
    request = tfs.classification.ClassificationRequest(model_spec=specs["classify"], input=given)
    assert regressed.result.regressions[0].value == 3
    assert tfs.stub.Classify(request).result.classifications[0].classes[0].score == 3
    tasks = [
        {"model_spec": spec, "method_name": f"tensorflow/serving/{each}"} for each, spec in specs.items()
    ]
    first, second = tfs.stub.MultiInference(
        tfs.inference.MultiInferenceRequest(tasks=tasks, input=given)
    ).results
    assert first.regression_result == regressed.result
    assert second.classification_result.classifications[0].classes[0].score == 3


def test_classify_and_regress_on_other_models(server):
    ((best, _),) = rest(server, "text", "classify", examples=[{"text": "good"}])["results"]
    assert best[0] == "glad"
    assert rest(server, "onnx", "classify", examples=[{"x": [1.0, 2.0]}]) == {"results": [[["", 2], ["", 4]]]}
    assert rest(server, "plain", "regress", examples=[{"x": 2.0}]) == {"results": [4]}
    old = rest(server, "plain", "regress", signature_name="tensorflow/serving/regress", examples=[{"x": 2.0}])
    assert old == {"results": [4]}


def test_status_and_metadata(server, tfs):
    status = {"version": "123", "state": "AVAILABLE", "status": {"error_code": "OK", "error_message": ""}}
    (for_openai,) = (each for each in server.get("/v1/models").json()["data"] if each["id"] == "two")
    assert server.get("/v1/models/two").json() == for_openai | {
        "model_version_status": [status],
        "name": "two",
        "ready": True,
    }
    assert server.get("/v1/models/half_plus_three").json()["ready"]  # The archive's own name for it.
    described = server.get("/v1/models/two/versions/123/metadata").json()["metadata"]["signature_def"]
    sizes = [{"size": "-1", "name": ""}, {"size": "1", "name": ""}]
    assert described["signature_def"]["serving_default"]["inputs"] == {
        "x": {"dtype": "DT_FLOAT", "tensor_shape": {"dim": sizes, "unknown_rank": False}, "name": "x:0"}
    }
    spec = {"model_spec": {"name": "two"}}
    (found,) = tfs.models.GetModelStatus(
        tfs.get_model_status.GetModelStatusRequest(**spec)
    ).model_version_status
    assert (found.version, found.state) == (123, found.AVAILABLE)
    request = tfs.get_model_metadata.GetModelMetadataRequest(**spec, metadata_field=["signature_def"])
    signatures = tfs.get_model_metadata.SignatureDefMap()
    assert tfs.stub.GetModelMetadata(request).metadata["signature_def"].Unpack(signatures)
    assert signatures.signature_def["regress_x_to_y"].method_name == "tensorflow/serving/regress"


@pytest.mark.parametrize(
    ("path", "body", "status", "says"),
    [
        ("absent:predict", "{}", 404, "Servable not found for request: Latest(absent)"),
        (
            "two/versions/9:predict",
            "{}",
            404,
            "Specific(two, 9); there is no version 9; the versions are: 123",
        ),
        ("two/labels/x:predict", "{}", 400, "Unrecognized servable version label: x"),
        ("two:guess", "{}", 400, "Malformed request: POST /v1/models/two:guess"),
        ("two:explain", "{}", 400, "has no explainer"),
        ("two:predict", "", 400, "JSON Parse error: The document is empty"),
        ("two:predict", "[1]", 400, "Is not object"),
        ("two:predict", "{}", 400, "Missing 'inputs' or 'instances' key"),
        ("two:predict", '{"instances": [1], "inputs": [1]}', 400, "only one of"),
        ("two:predict", '{"instances": [1, "a"]}', 400, "element: 1 of 'instances' list."),
        ("two:predict", '{"inputs": ["a"]}', 400, "Type: String is not of expected type: float"),
        ("two:predict", '{"instances": [[1], [1, 2]]}', 400, "{'x': [2]}, are not the first element's"),
        ("two:predict", '{"inputs": [[1], [1, 2]]}', 400, "unequal length"),
        ("two:predict", '{"inputs": {"z": [1]}}', 400, "Missing named input: x"),
        ("two:predict", '{"instances": [{"z": 1}]}', 400, "there is no input 'z'; the model takes 'x'"),
        ("two:predict", '{"inputs": %s1%s}' % ("[" * 33, "]" * 33), 400, "more than 32 deep"),  # noqa: UP031
        ("two:predict", '{"signature_name": "s", "inputs": 1}', 400, 'Serving signature name: "s" not found'),
        ("two:regress", '{"examples": [{"x": [1, 2.0]}]}', 400, "only floats, only integers or only strings"),
        ("two:regress", '{"signature_name": "regress_x_to_y", "examples": [{"x": 1}]}', 400, "refused this"),
        ("keras:predict", '{"instances": [[1, 2]]}', 400, "has shape [1, 2]; expected [?, 4]"),
        ("text:predict", '{"inputs": {"input_ids": [[1.0]], "attention_mask": [[1]]}}', 400, "type: int64"),
        ("assorted:predict", '{"signature_name": "add", "instances": [0]}', 400, "has no shape information"),
    ],
)
def test_bad_rest_requests(server, path, body, status, says):
    assert says in plain_message_of(server.post(body, f"/v1/models/{path}"), status)


def test_bad_grpc_requests(tfs):
    short, x = tfs.tf.make_tensor_proto(np.float32([1, 2])), np.float32([1])
    short.tensor_content = short.tensor_content[:-1]
    for inputs, options, code, says in [
        ({"x": x}, {"spec": {"version": {"value": 9}}}, "NOT_FOUND", "Specific(two, 9)"),
        ({"x": x}, {"signature": "s"}, "FAILED_PRECONDITION", 'Serving signature key "s" not found.'),
        ({}, {}, "INVALID_ARGUMENT", "input size does not match signature"),
        ({"z": x}, {}, "INVALID_ARGUMENT", "there is no input 'z'"),
        ({"x": np.int32([1])}, {}, "INVALID_ARGUMENT", "(float32 [?, 1]) got int32"),
        ({"x": short}, {}, "INVALID_ARGUMENT", "needs 8 bytes; 7 arrived"),
        ({"x": x}, {"output_filter": ["z"]}, "INVALID_ARGUMENT", "output tensor alias not found"),
        ({"x": x}, {"output_filter": ["y", "y"]}, "INVALID_ARGUMENT", "duplicate output tensor alias"),
    ]:
        with pytest.raises(grpc.RpcError) as refusal:
            tfs.ask("two", inputs, **options)
        assert (refusal.value.code().name, says in refusal.value.details()) == (code, True), refusal.value


def test_gzip_and_a_byte_order_mark(server):
    body = gzip.compress('{"instances": [1]}\r\n'.encode("utf-8-sig"))
    answer = server.answer(body, "/v1/models/two:predict", headers={"content-encoding": "gzip"})
    assert answer == {"predictions": [2.5]}


def test_reloading_the_config_needs_a_key_and_replays_warm_up_requests(server, tfs, tmp_path):
    log = library("tensorflow_serving.apis.prediction_log_pb2").PredictionLog
    for number, name in ((1, "x"), (2, "wrong")):
        (doubler(tmp_path / f"{number}/model.onnx").parent / "assets.extra").mkdir()
        request = {"inputs": {name: tfs.tf.make_tensor_proto(np.float32([[1, 2]]))}}
        with tfs.tf.io.TFRecordWriter(
            f"{tmp_path}/{number}/assets.extra/tf_serving_warmup_requests"
        ) as writer:
            writer.write(log(predict_log={"request": request}).SerializeToString())

    def reload(models, **options):
        request = tfs.model_management.ReloadConfigRequest(config={"model_config_list": {"config": models}})
        return tfs.models.HandleReloadConfigRequest(request, **options)

    model = {"name": "late", "base_path": str(tmp_path), "version_labels": {"stable": 1}}
    with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
        reload([model])
    reload([model], metadata=KEY)
    response = tfs.ask("late", {"x": np.float32([[1, 2]])}, spec={"version_label": "stable"})
    assert (response.model_spec.version.value, response.outputs["y"].float_val) == (1, [2, 4])
    assert "warm-up requests failed" in server.get("/v1/models/late/versions/2").text
    reload([], metadata=KEY)
    assert (server.status_of("/v1/models/late"), server.status_of("/v1/models/two")) == (404, 200)


def test_an_archive_with_no_handler(server):
    def invoke(body, attributes="", **headers):
        headers |= {"X-Amzn-SageMaker-Custom-Attributes": attributes}
        return server.post(body, "/endpoints/plain/invocations", headers=headers)

    assert invoke("[1, 2]").json() == {"predictions": [[3.5, 4]]}
    assert invoke("1\r\n2\r\n\r\n", **{"content-type": "text/csv"}).json() == {"predictions": [3.5, 4]}
    lines = invoke(
        "1", "tfs-model-name=half_plus_three,tfs-model-version=123", accept="application/jsonlines"
    )
    assert (lines.headers["content-type"], lines.json()) == ("application/jsonlines", {"predictions": [3.5]})
    assert invoke('{"examples": [{"x": 2.0}]}', "tfs-method=regress").json() == {"results": [4]}
    for attributes in ("tfs-model-name=two", "tfs-model-version=124"):
        assert invoke("1", attributes).json()["OriginalStatusCode"] == 404


def test_input_and_output_handlers_and_their_context(server):
    path = "/endpoints/handled/invocations"
    assert server.answer("[1, 2]", path) == [200, {"predictions": [3.5, 4]}]
    assert server.answer('["a"]', path)[0] == 400  # The output handler sees errors too.
    attributes = "tfs-model-name=three,tfs-model-version=7"
    headers = {
        "content-type": "application/x-context",
        "accept": "a/b",
        "x-amzn-sagemaker-custom-attributes": attributes,
    }
    told = json.loads(json.loads(server.post("12", path, headers=headers).json()["OriginalMessage"])["error"])
    name, version, method, (status,), _, reply_bytes, *others = told
    assert (name, version, method, status["state"], reply_bytes > 0) == (
        "three",
        "7",
        None,
        "AVAILABLE",
        True,
    )
    assert others == [attributes, "application/x-context", "a/b", 2]
    assert server.status_of("/v1/models/three") == 404  # The model behind a handler is private.


def test_a_half_copied_saved_model_is_named(saved_models, tmp_path):
    shutil.copytree(
        saved_models / "half_plus_two_cpu/00000123", tmp_path / "m", copy_function=shutil.copyfile
    )
    (data := next((tmp_path / "m/variables").glob("*.data*"))).write_bytes(data.read_bytes()[:5])
    assert "the SavedModel is incomplete, corrupt" in error_line(
        "compile", tmp_path / "m", "-o", tmp_path / "o"
    )


def test_our_messages_are_current_and_match_the_real_clients(tfs, tmp_path):
    from google.protobuf import descriptor_pb2, descriptor_pool

    library("tritonclient.grpc")
    library("tensorflow_serving.apis.prediction_log_pb2")
    succeed(tmp_path / "set", program=ROOT / "scripts/protos", env={"PYTHON": sys.executable})
    shipped = (ROOT / "src/haizen/protocols/protos/descriptors.binpb").read_bytes()
    fresh, stored = (
        [file for file in descriptor_pb2.FileDescriptorSet.FromString(data).file if "/" not in file.name]
        for data in ((tmp_path / "set").read_bytes(), shipped)
    )
    assert fresh == stored, "run scripts/protos"
    stored = [
        file for file in stored if not file.package.startswith("google.")
    ]  # test_vertex.py calls those.
    renamed = {"inference.InferTensor": "inference.ModelInferRequest.InferInputTensor"}
    for name, message in ((f"{f.package}.{m.name}", m) for f in stored for m in f.message_type):
        theirs = descriptor_pool.Default().FindMessageTypeByName(renamed.get(name, name)).fields_by_name
        assert [(f.number, f.type) for f in message.field] == [
            (theirs[f.name].number, theirs[f.name].type) for f in message.field
        ], name
