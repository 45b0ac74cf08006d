"""ResNet-50 in float32 on binary tensors, against TensorFlow and against the engine with no server."""

import contextlib
import functools
import http.client
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import grpc
import numpy as np
import servers
from load import HERE, MODELS, WORK, turns
from results import TARGET_COLUMNS, markdown, ratio_row

from haizen.protocols.protos import inference, serving

CLIENTS = 8
SAVED_MODEL = MODELS / "saved_model"
TENSORFLOW, ENGINE = "TensorFlow alone", "the faster engine alone"
SAVED_HTTP, SAVED_GRPC = "SavedModel, Open Inference HTTP", "SavedModel, TensorFlow Serving gRPC"
ONNX_HTTP, ONNX_GRPC = "ONNX, Open Inference HTTP", "ONNX, Open Inference gRPC"
_TARGETS = (
    (SAVED_HTTP, TENSORFLOW, 1.0),
    (SAVED_GRPC, TENSORFLOW, 1.0),
    (SAVED_HTTP, ONNX_HTTP, 0.9),
    (ONNX_HTTP, ENGINE, 0.85),
    (ONNX_GRPC, ENGINE, 0.85),
)

Rate = Callable[[float], float]  # Takes seconds.


def under_load(
    connect: Callable[[], contextlib.AbstractContextManager[Callable[[], object]]], seconds: float
) -> float:
    """Each client's own rate between its first answer and its last, so that neither end of a turn counts."""
    deadline = time.perf_counter() + seconds

    def client(_: int) -> float:
        answered = []
        with connect() as ask:
            while time.perf_counter() < deadline or len(answered) < 3:
                ask()
                answered.append(time.perf_counter())
        return (len(answered) - 1) / (answered[-1] - answered[0])

    with ThreadPoolExecutor(CLIENTS) as pool:
        return sum(pool.map(client, range(CLIENTS)))


@contextlib.contextmanager
def over_http(url: str, tensor: dict, data: bytes) -> Iterator[Callable[[], None]]:
    inputs = [tensor | {"parameters": {"binary_data_size": len(data)}}]
    head = json.dumps({"inputs": inputs, "parameters": {"binary_data_output": True}}).encode()
    body, headers = head + data, {"Inference-Header-Content-Length": str(len(head))}

    def ask() -> None:
        connection.request("POST", "/v2/models/m/infer", body, headers)
        response = connection.getresponse()
        if (answer := response.read()) and response.status != 200:
            raise RuntimeError(answer)

    with contextlib.closing(http.client.HTTPConnection(urlsplit(url).netloc)) as connection:
        yield ask


@contextlib.contextmanager
def over_grpc(port: int, method: str, message: bytes) -> Iterator[Callable[[], bytes]]:
    with grpc.insecure_channel(f"127.0.0.1:{port}") as channel:
        yield functools.partial(channel.unary_unary(method), message)


def start_haizen(
    started: contextlib.ExitStack, name: str, source: object, array: np.ndarray
) -> tuple[str, int]:
    port = servers.free_port()
    server = servers.haizen(name, WORK, f"m={source}", "--grpc-port", str(port))
    np.save(first := WORK / f"{name}.npy", array)
    print(f"starting {name}", file=sys.stderr)
    started.callback(server.stop)
    server.start(first, "application/x-npy")
    return server.url, port


def start_bare(started: contextlib.ExitStack, engine: str, model: object) -> Rate:
    command = [sys.executable, servers.PEERS / "bare_float32.py", engine, model]
    environment = os.environ | {"TF_CPP_MIN_LOG_LEVEL": "3"}
    process = subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment
    )
    started.enter_context(process)

    def rate(seconds: float) -> float:
        print(seconds, file=process.stdin, flush=True)
        return float(process.stdout.readline())

    return rate


def start_all(started: contextlib.ExitStack) -> dict[str, Rate]:
    random = np.random.default_rng(0)
    pixels = random.standard_normal((1, 3, 224, 224), np.float32)
    images = random.integers(0, 256, (1, 224, 224, 3), np.uint8)
    saved_url, saved_port = start_haizen(started, "haizen-savedmodel", SAVED_MODEL, images)
    onnx_url, onnx_port = start_haizen(started, "haizen-onnx", MODELS / "resnet50.onnx", pixels)

    floats = {"name": "x", "datatype": "FP32", "shape": pixels.shape}
    whole = {"name": "images", "datatype": "UINT8", "shape": images.shape}
    infer = inference.ModelInferRequest(
        model_name="m", inputs=[floats], raw_input_contents=[pixels.tobytes()]
    )
    sizes = {"dim": [{"size": size} for size in images.shape]}
    proto = {"dtype": "DT_UINT8", "tensor_shape": sizes, "tensor_content": images.tobytes()}
    predict = serving.PredictRequest(model_spec={"name": "m"}, inputs={"images": proto})
    clients = {
        SAVED_HTTP: (over_http, saved_url, whole, images.tobytes()),
        SAVED_GRPC: (
            over_grpc,
            saved_port,
            "/tensorflow.serving.PredictionService/Predict",
            predict.SerializeToString(),
        ),
        ONNX_HTTP: (over_http, onnx_url, floats, pixels.tobytes()),
        ONNX_GRPC: (
            over_grpc,
            onnx_port,
            "/inference.GRPCInferenceService/ModelInfer",
            infer.SerializeToString(),
        ),
    }
    return {
        TENSORFLOW: start_bare(started, "tensorflow", SAVED_MODEL),
        **{name: functools.partial(under_load, functools.partial(*each)) for name, each in clients.items()},
        **{
            f"{name} alone": start_bare(started, name, MODELS / "resnet50.onnx")
            for name in ("openvino", "onnxruntime")
        },
    }


def compare(rounds: int, seconds: int) -> str:
    if not SAVED_MODEL.exists():
        builder = HERE.parent / "tests/helpers/tensorflow_models.py"
        subprocess.run([sys.executable, builder, "resnet50", SAVED_MODEL], check=True)
    with contextlib.ExitStack() as started:
        contenders = start_all(started)
        for warm_up in contenders.values():
            warm_up(2)
        rates: dict[str, list[float]] = {name: [] for name in contenders}
        for name in turns(contenders, rounds, "tensors"):
            rates[name].append(contenders[name](seconds))
    table = [
        ["entry", "per second"],
        *([name, f"{statistics.median(each):.1f}"] for name, each in rates.items()),
    ]
    rates[ENGINE] = max(rates["openvino alone"], rates["onnxruntime alone"], key=statistics.median)
    rows = [TARGET_COLUMNS]
    rows += [
        ratio_row(f"{ours} / {peer}", rates[ours], rates[peer], target) for ours, peer, target in _TARGETS
    ]
    return f"{markdown(table)}\n\n{markdown(rows)}"
