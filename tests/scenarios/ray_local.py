"""`--ray local`: every kind of model, the protocols, keys, splits and scaling, as without Ray."""

import json
import os
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import tritonclient.grpc
from aws_support import pack
from managed import ask, managed, model
from models import doubler
from ray_nodes import check_there_is_no_way_out, ip
from scenario_steps import step
from support import is_gone, message_of, wait_until
from torchserve_support import archive

work = Path(sys.argv[1])
check_there_is_no_way_out()
os.environ["PATH"] += ":/usr/sbin:/sbin"
# An address that Ray would take for this machine's own, with a route that ends at once.
ip("link add near type veth peer name far")
ip("address add 10.9.0.1/24 dev near")
ip("link set near up")
ip("link set far up")
ip("route add default dev near")

MOODY = """
    import os, time

    def predict(order: str):
        print("asked to", order)
        if order == "crash":
            os._exit(3)
        if order == "hang":
            time.sleep(600)
        yield from ("one ", "two")
"""
HANDLER = """
def handle(data, context):
    return data and [bytes(each["body"]).upper() for each in data]
"""
TOOLKIT = """
def model_fn(folder): ...
def transform_fn(model, body, kind, accept):
    return "handled", "text/plain"
"""
PIPELINE = """
steps:
  more: {source: "steps.py:more"}
  twice: {source: "steps.py:twice", separate: true}
"""
STEPS = "def more(x: float):\n    return x + 1\ndef twice(x: float):\n    return 2 * x\n"


def name_of(process):
    """It may have ended since it was listed."""
    try:
        return process.name()
    except psutil.NoSuchProcess:
        return ""


def workers_of(server):
    return [
        each for each in server.children() if not is_gone(each) and "haizen.runtime.worker" in each.cmdline()
    ]


@step
def ray_stays_on_loopback(server):
    listening = {each.laddr.ip for each in psutil.net_connections() if each.status == psutil.CONN_LISTEN}
    assert listening <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}, listening
    # The kernel would have asked for the neighbour of any address that something tried to reach.
    assert Path("/proc/net/arp").read_text().splitlines()[1:] == []
    assert not any("_raylet" in each.path for each in psutil.Process(server.process.pid).memory_maps())


@step
def a_compiled_model_answers_http_and_grpc(server):
    assert server.answer(json={"instances": [[1, 2]]}, path="/v1/models/graph:predict") == {
        "predictions": [[2, 4]]
    }
    tensor = tritonclient.grpc.InferInput("x", [200_000, 2], "FP32")
    tensor.set_data_from_numpy(sent := np.random.default_rng(0).random((200_000, 2), np.float32))
    with tritonclient.grpc.InferenceServerClient(server.grpc_address) as client:
        assert np.array_equal(client.infer("graph", [tensor]).as_numpy("y"), 2 * sent)
    (worker,) = workers_of(server)
    assert "raylet" in [each.name() for each in worker.parents()]


@step
def a_stranger_at_an_actor_gets_nothing(server):
    (worker,) = workers_of(server)
    (port,) = {each.laddr.port for each in worker.net_connections()}
    with socket.create_connection(("127.0.0.1", port), timeout=30) as stranger:
        stranger.sendall(b"\xff" * 50)
        assert stranger.recv(1) == b""
    assert server.answer(json={"instances": [[3, 4]]}, path="/v1/models/graph:predict") == {
        "predictions": [[6, 8]]
    }
    assert workers_of(server) == [worker]


@step
def a_stream_a_crash_and_a_freeze(server):
    server.api.deploy("moody", model(work / "moody", MOODY))
    assert server.post("speak", "/predict/moody").text == "one two"
    wait_until(lambda: "[moody] asked to speak" in server.log)
    assert "exited with status 3 on 127.0.0.1" in message_of(server.post("crash", "/predict/moody"), 500)
    assert server.post("speak", "/predict/moody").text == "one two"
    max(workers_of(server), key=psutil.Process.create_time).send_signal(signal.SIGSTOP)
    assert server.post("speak", "/predict/moody").text == "one two"
    assert "a worker froze" in server.log
    server.api.undeploy("moody")


@step
def a_pipeline_and_an_archive(server):
    model(work / "pipeline", STEPS, "steps.py").with_name("pipeline.yaml").write_text(PIPELINE)
    server.api.deploy("steps", work / "pipeline")
    assert ask(server, "steps", 4) == (1, 10)
    wait_until(lambda: server.metric("haizen_step_runs_total", endpoint="steps", step="twice") == 1)
    archive(work / "store", "loud", model(work / "handler", HANDLER, "handler.py"))
    server.api.deploy("loud", work / "store" / "loud.mar")
    assert server.post("abc", "/predictions/loud").text == "ABC"
    for name in ("steps", "loud"):
        server.api.undeploy(name)
    wait_until(lambda: len(workers_of(server)) == 1)


@step
def an_archive_keeps_its_handler_and_its_flags(server):
    assert server.post("x", "/endpoints/folder/invocations").text == "handled"
    (work / "shapes.json").write_text('{"x": [3, 2]}')
    packed = pack(work / "packed.tar.gz", {"graph.onnx": (work / "graph.onnx").read_bytes()})
    server.api.deploy("packed", packed, input_shapes=str(work / "shapes.json"))
    assert "[packed] on 127.0.0.1: packed: checking and timing" in server.log
    assert len(list((work / "home").glob("cache/parcels/*/input_shapes/shapes.json"))) == 1
    for name in ("folder", "packed"):
        server.api.undeploy(name)
    wait_until(lambda: len(workers_of(server)) == 1)


@step
def splits_and_scaling_to_zero(server):
    server.api.deploy("sum", model(work / "one", "x + 1"), min_workers=0)
    server.api.deploy("sum", model(work / "two", "x + 2"), min_workers=0, weight=50)
    with ThreadPoolExecutor(30) as clients:
        assert set(clients.map(lambda _: ask(server, "sum"), range(30))) == {(1, 2), (2, 3)}
    wait_until(lambda: len(workers_of(server)) == 1)
    wait_until(lambda: sum(name_of(each).startswith("ray::ReplicaActor") for each in server.children()) == 1)
    assert ask(server, "sum", 5) in ((1, 6), (2, 7))


@step
def what_cannot_start_says_why(server):
    assert "Traceback" not in server.log
    server.expects_tracebacks = True
    broken = model(work / "broken", "raise ValueError('no weights')\ndef predict(x): ...\n")
    assert "no weights" in server.refusal("deploy", broken)
    greedy = server.refusal("deploy", work / "one/model.py", "--resource", "GPU=2", "--start-timeout", "1")
    assert "Ray placed no worker that reserves GPU=2 within 1 s" in greedy


@step
def keys_hold(server):
    key = server.api.create_key("app")["key"]
    body = {"json": {"instances": [[1, 2]]}, "path": "/v1/models/graph:predict"}
    assert server.post(**body).status_code == 401
    assert server.answer(**body, headers={"Authorization": f"Bearer {key}"}) == {"predictions": [[2, 4]]}


@step
def a_stop_leaves_no_process(server):
    started = server.children()
    server.process.terminate()
    assert server.process.wait(60) == 0
    wait_until(lambda: all(map(is_gone, started)))


(work / "haizen.yaml").write_text(
    json.dumps({"endpoints": {"graph": {"source": str(doubler(work / "graph.onnx"))}}})
)
model(work / "folder/code", TOOLKIT, "inference.py")
(work / "folder/1").mkdir()
doubler(work / "folder/1/model.onnx")  # So it also looks like a folder of versions.
flags = (
    work / "folder",
    "--ray",
    "local",
    "--config",
    work / "haizen.yaml",
    "--min-workers",
    1,
    "--idle-timeout",
    2,
)
with managed(work / "home", *flags, grpc=True) as server:
    an_archive_keeps_its_handler_and_its_flags(server)
    a_compiled_model_answers_http_and_grpc(server)
    a_stranger_at_an_actor_gets_nothing(server)
    a_stream_a_crash_and_a_freeze(server)
    a_pipeline_and_an_archive(server)
    splits_and_scaling_to_zero(server)
    what_cannot_start_says_why(server)
    keys_hold(server)
    ray_stays_on_loopback(server)
    a_stop_leaves_no_process(server)
