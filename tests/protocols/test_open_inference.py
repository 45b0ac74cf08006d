"""The Open Inference Protocol, through Triton's own clients."""

import gzip
import json
import queue
import time

import grpc
import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase
from models import doubler, save_graph
from support import plain_message_of, serve, wait_until
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

KEY = {"authorization": "Bearer sesame"}
VALUES = {
    "bool": np.array([True, False]),
    "uint8": np.array([0, 255], np.uint8),
    "int16": np.array([-32768, 7], np.int16),
    "int64": np.array([2**63 - 1, -1]),
    "uint64": np.array([2**64 - 1, 0], np.uint64),
    "float16": np.array([0.1, 65504], np.float16),
    "float": np.array([0.1, 1e-45], np.float32),
    "double": np.array([1 / 3, -1e308]),
    "string": np.array(["é".encode(), b""], object),
}
FUNCTIONS = """
import pathlib, time
import numpy as np

def scale(x: np.ndarray, by: float = 2):
    return {"scaled": x * by, "total": x.sum()}

def words(text: str):
    for word in text.split():
        if word == "fail":
            raise ValueError("no more")
        yield word

def slow(folder: str):
    try:
        pathlib.Path(folder, "started").touch()
        for _ in range(2000):
            time.sleep(0.01)
            yield "."
    finally:
        pathlib.Path(folder, "ended").touch()
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("open-inference")
    inputs, outputs = (", ".join(f"{name}[N] {side}_{name}" for name in VALUES) for side in ("in", "out"))
    body = "\n".join(f"out_{name} = Identity(in_{name})" for name in VALUES)
    types = save_graph(folder / "types.onnx", f"({inputs}) => ({outputs}) {{ {body} }}")
    (folder / "f.py").write_text(FUNCTIONS)
    functions = [f"{name}={folder}/f.py:{name}" for name in ("scale", "words", "slow")]
    sources = types, doubler(folder / "double.onnx"), *functions
    with serve(*sources, "--max-body-mb", 20, grpc=True, env={"HAIZEN_API_KEY": "sesame"}) as running:
        yield running
        running.expects_tracebacks = True


@pytest.fixture(params=["http", "grpc"])
def triton(request, server):
    module = getattr(tritonclient, request.param)
    address = server.grpc_address if request.param == "grpc" else f"127.0.0.1:{server.port}"
    with module.InferenceServerClient(address) as client:
        client.tensors = lambda arrays, **options: tensors(module, arrays, **options)
        client.module = module
        yield client


def tensors(module, arrays, **options):
    made = [module.InferInput(n, list(a.shape), np_to_triton_dtype(a.dtype)) for n, a in arrays.items()]
    for each, array in zip(made, arrays.values(), strict=True):
        each.set_data_from_numpy(array, **options)
    return made


def test_health_and_metadata(triton):
    assert triton.is_server_live() and triton.is_server_ready()
    assert triton.is_model_ready("double") and triton.is_model_ready("double", "1")
    assert not triton.is_model_ready("double", "2") and not triton.is_model_ready("absent")
    options = {"as_json": True} if triton.module is tritonclient.grpc else {}
    assert "binary_tensor_data" in triton.get_server_metadata(**options)["extensions"]
    (given,) = triton.get_model_metadata("double", **options)["inputs"]
    assert (given["name"], given["datatype"], list(map(int, given["shape"]))) == ("x", "FP32", [-1, 2])
    config = triton.get_model_config("double", **options)
    assert config.get("config", config)["output"][0]["data_type"] == "TYPE_FP32"


def test_every_type_comes_back_bit_for_bit(triton):
    result = triton.infer("types", triton.tensors({f"in_{name}": array for name, array in VALUES.items()}))
    for name, array in VALUES.items():
        found = result.as_numpy(f"out_{name}")
        assert (found.dtype, found.tolist()) == (array.dtype, array.tolist())


def test_json_and_binary_tensors_mix(server):
    module = tritonclient.http
    inputs = [
        *tensors(module, {f"in_{n}": a for n, a in VALUES.items() if n != "float16"}, binary_data=False),
        *tensors(module, {"in_float16": VALUES["float16"]}),
    ]
    outputs = [module.InferRequestedOutput(f"out_{n}", binary_data=n == "string") for n in VALUES]
    with module.InferenceServerClient(f"127.0.0.1:{server.port}") as client:
        result = client.infer("types", inputs, outputs=outputs, request_id="r1")
    assert result.get_response()["id"] == "r1"
    assert {n: result.as_numpy(f"out_{n}").tolist() for n in VALUES} == {
        n: a.tolist() for n, a in VALUES.items()
    }


@pytest.mark.parametrize("algorithm", ["gzip", "deflate"])
def test_compression(triton, algorithm):
    names = ("request_compression_algorithm", "response_compression_algorithm")
    options = dict.fromkeys(
        names if triton.module is tritonclient.http else ["compression_algorithm"], algorithm
    )
    rows = np.arange(2000, dtype=np.float32).reshape(-1, 2)
    assert (triton.infer("double", triton.tensors({"x": rows}), **options).as_numpy("y") == rows * 2).all()


def test_messages_up_to_the_body_limit_and_no_further(triton):
    rows = np.ones((2_000_000, 2), np.float32)
    assert triton.infer("double", triton.tensors({"x": rows})).as_numpy("y").sum() == 8e6
    with pytest.raises(InferenceServerException) as refusal:
        triton.infer("double", triton.tensors({"x": np.ones((2_600_000, 2), np.float32)}))
    assert refusal.value.status() in ("413", "StatusCode.RESOURCE_EXHAUSTED")


def test_the_classification_extension(triton):
    wanted = [triton.module.InferRequestedOutput("y", class_count=1)]
    result = triton.infer("double", triton.tensors({"x": np.float32([[1, 3], [2, 0]])}), outputs=wanted)
    assert result.as_numpy("y").tolist() == [[b"6.0:1"], [b"4.0:0"]]


def test_a_function_takes_and_gives_arrays(triton):
    result = triton.infer("scale", triton.tensors({"x": np.int32([[1, 2]]), "by": np.float32([3])}))
    assert (result.as_numpy("scaled").tolist(), result.as_numpy("total").tolist()) == ([[3, 6]], 3)


@pytest.mark.parametrize(
    ("arrays", "options", "says"),
    [
        (
            {"z": np.ones((1, 2), np.float32)},
            {},
            "there is no input 'z'; the model takes 'x' (float32 [?, 2])",
        ),
        ({"x": np.ones((1, 3), np.float32)}, {}, "has shape [1, 3]; expected [?, 2]"),
        ({"x": np.ones((1, 2))}, {}, "(float32 [?, 2]) got float64"),
        ({"x": np.ones((1, 2), np.float32)}, {"model_version": "7"}, "no version '7'; the versions are: 1"),
        ({"x": np.ones((1, 2), np.float32)}, {"sequence_id": 4}, "part of a sequence"),
    ],
)
def test_bad_input_through_the_clients(triton, arrays, options, says):
    with pytest.raises(InferenceServerException) as refusal:
        triton.infer("double", triton.tensors(arrays), **options)
    assert says in refusal.value.message()
    assert refusal.value.status() in ("400", "404", "StatusCode.INVALID_ARGUMENT", "StatusCode.NOT_FOUND")


def nested(depth):
    return json.loads("[" * depth + "1" + "]" * depth)


@pytest.mark.parametrize(
    ("change", "binary", "says"),
    [
        ({"data": [[1, 2], [3]]}, b"", "unequal length"),
        ({"data": [1, 2, 3]}, b"", "needs 2 values; 3 arrived"),
        ({"data": [[1], [2]]}, b"", "nested as [2, 1]"),
        ({"data": [1, "2"]}, b"", "got '2'"),
        ({"data": [1, None]}, b"", "got null"),
        ({"data": nested(33)}, b"", "more than 32 deep"),
        ({"data": [1, 2], "datatype": "FLOAT"}, b"", "datatype 'FLOAT'"),
        ({"data": [1, 2], "shape": [-1, 2]}, b"", "0 or more"),
        ({"data": [1, 2], "shape": [2**40, 2**40]}, b"", "no request can fill"),
        ({"data": [1, 2], "shape": "2"}, b"", "not an inference request"),
        ({}, b"", "either data or"),
        ({"parameters": {"binary_data_size": 7}}, b"1234567", "needs 8 bytes; 7 arrived"),
        ({"parameters": {"binary_data_size": 8}}, b"1234567", "but 7 bytes are left"),
        ({"parameters": {"binary_data_size": 8}}, b"123456789", "1 bytes follow"),
        ({"parameters": {"binary_data_size": 5}, "datatype": "BYTES"}, b"\xff\0\0\0a", "needs 2 strings"),
        ({"parameters": {"shared_memory_region": "r"}}, b"", "shared memory"),
    ],
)
def test_bad_tensors(server, change, binary, says):
    head = json.dumps({"inputs": [{"name": "x", "shape": [1, 2], "datatype": "FP32"} | change]}).encode()
    headers = {"Inference-Header-Content-Length": str(len(head))}
    assert says in plain_message_of(
        server.post(head + binary, "/v2/models/double/infer", headers=headers), 400
    )


def test_bad_bodies(server):
    def refusal(body, status=400, **headers):
        return plain_message_of(server.post(body, "/v2/models/double/infer", headers=headers), status)

    assert "nested too deeply" in refusal(b"[" * 100_000)
    assert "but the body has 2 bytes" in refusal(b"{}", **{"Inference-Header-Content-Length": "3"})
    assert "inflates to more" in refusal(
        gzip.compress(bytes(21_000_000)), 413, **{"Content-Encoding": "gzip"}
    )
    assert "not one whole gzip" in refusal(gzip.compress(b"{}")[:-4], **{"Content-Encoding": "gzip"})
    assert "no route" in plain_message_of(server.get("/v2/systemsharedmemory/status"), 404)


def test_typed_contents(server):
    request = service_pb2.ModelInferRequest(model_name="double")
    given = request.inputs.add(name="x", datatype="FP32", shape=[1, 2], contents={"fp32_contents": [0.1, 3]})
    with grpc.insecure_channel(server.grpc_address) as channel:
        infer = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer
        assert infer(request).raw_output_contents == [(np.float32([0.1, 3]) * 2).tobytes()]
        given.contents.fp32_contents.append(1)
        with pytest.raises(grpc.RpcError, match="needs 2 values; 3 arrived"):
            infer(request)


def test_a_stream_has_a_response_for_each_piece_and_outlives_an_error(server):
    events = queue.Queue()
    with tritonclient.grpc.InferenceServerClient(server.grpc_address) as client:
        client.start_stream(
            lambda result, error: events.put(str(error or result.as_numpy("output")[0].decode()))
        )
        for text in (b"one fail", b"two three"):
            client.async_stream_infer("words", tensors(tritonclient.grpc, {"text": np.array([text], object)}))
        seen = [events.get(timeout=30) for _ in range(4)]
    assert seen == ["one", "the model failed: ValueError: no more", "two", "three"]


@pytest.mark.parametrize("how", ["deadline", "cancel"])
def test_a_deadline_or_a_cancellation_stops_the_work(server, tmp_path, how):
    inputs = tensors(tritonclient.grpc, {"folder": np.array([bytes(tmp_path)], object)})
    with tritonclient.grpc.InferenceServerClient(server.grpc_address) as client:
        timeout = 2 if how == "deadline" else None
        call = client.async_infer("slow", inputs, lambda result, error: None, client_timeout=timeout)
        wait_until((tmp_path / "started").exists)
        started = time.monotonic()
        if how == "cancel":
            call.cancel()
        wait_until((tmp_path / "ended").exists)
    assert time.monotonic() - started < 15  # Left alone, it takes over 20 s.


def test_standard_health_and_reflection(server):
    with grpc.insecure_channel(server.grpc_address) as channel:
        health = health_pb2_grpc.HealthStub(channel)
        for name in ("", "double", "inference.GRPCInferenceService"):
            assert health.Check(health_pb2.HealthCheckRequest(service=name)).status == 1
        assert next(health.Watch(health_pb2.HealthCheckRequest(service="absent"))).status == 3
        database = ProtoReflectionDescriptorDatabase(channel)
        services = list(database.get_services())
        assert "tensorflow.serving.PredictionService" in services
        assert all(database.FindFileContainingSymbol(name).service for name in services)


def test_the_repository_needs_the_key(triton, photo_server):
    for call in (triton.get_model_repository_index, lambda **k: triton.unload_model("double", **k)):
        for headers in ({}, {"authorization": "Bearer sesam"}):
            with pytest.raises(InferenceServerException, match="needs the server's key"):
                call(headers=headers)
    assert triton.is_model_ready("double")
    keyless = photo_server.post(path="/v2/repository/models/tiny/load", headers={"authorization": "Bearer"})
    assert "HAIZEN_API_KEY" in plain_message_of(keyless, 403)


def test_unload_load_and_upload(triton, tmp_path):
    def states():
        options = {"as_json": True} if triton.module is tritonclient.grpc else {}
        index = triton.get_model_repository_index(headers=KEY, **options)
        return {row["name"]: row["state"] for row in (index["models"] if options else index)}

    def doubled(name):
        return triton.infer(name, triton.tensors({"x": np.float32([[1, 2]])})).as_numpy("y").tolist()

    triton.unload_model("double", headers=KEY)
    assert states()["double"] == "UNAVAILABLE" and triton.is_server_ready()
    triton.load_model("double", headers=KEY)
    assert states()["double"] == "READY" and doubled("double") == [[2, 4]]

    graph = doubler(tmp_path / "m.onnx").read_bytes()
    triton.load_model("sent", headers=KEY, config="{}", files={"file:3/model.onnx": graph})
    for files, says in (
        ({"file:4/model.onnx": graph[:9]}, "corrupt"),
        ({"file:1/../../x": b"1"}, "VERSION/NAME"),
    ):
        with pytest.raises(InferenceServerException, match=says):
            triton.load_model("sent", headers=KEY, config="{}", files=files)
    assert triton.is_model_ready("sent", "3") and doubled("sent") == [[2, 4]]
    triton.unload_model("sent", headers=KEY)
    with pytest.raises(InferenceServerException, match="no model named 'etc'"):
        triton.load_model("etc", headers=KEY)
