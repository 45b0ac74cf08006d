"""The same calls go to TorchServe 0.12 and to haizen. They may differ only as the migration page says."""

import base64
import contextlib
import difflib
import functools
import http.server
import io
import json
import os
import re
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from PIL import Image
from support import ROOT, library, need, wait_until
from torchserve_support import PROBE, TorchServe, archive, vision_archives, workflow_archives

pytestmark = pytest.mark.slow

PAGE = ROOT / "docs/migrate/torchserve.md"
SHORT_LIVED_JVM = (
    "vmargs=-XX:TieredStopAtLevel=1 -XX:+UseSerialGC\n"  # Its optimising compiler never pays here.
)
# For each call whose reply differs: words of the row that says so.
OWN_DOCUMENTS, NAMES_THE_FAULT = "haizen's own documents", "The message names the file and the fault"
NAMES_THE_STEP = "The message names the node and the cause"
DIFFERENCES = {
    "inference: OPTIONS /": OWN_DOCUMENTS,
    "inference: GET /api-description": OWN_DOCUMENTS,
    "inference: OPTIONS /predictions/probe": OWN_DOCUMENTS,
    "management: OPTIONS /": OWN_DOCUMENTS,
    "management: GET /api-description": OWN_DOCUMENTS,
    "inference: POST /predictions/probe application/x-www-form-urlencoded b'hello'": "It arrives as `body`",
    "inference: POST /predictions/probe application/x-www-form-urlencoded b'a=1&a=2'": "is given twice",
    "inference: POST /predictions/probe two files of one name": "is given twice",
    "inference: POST /predictions/probe too large": "The 413 has a JSON body",
    "handler: large 200001": "a 500 that names `max_response_size`",
    "a batch with one bad request": "only that request fails",
    "a grey photo": "fail on grey and RGBA photos",
    "management: POST /workflows?url=lacking.war": NAMES_THE_STEP,
    "inference: POST /wfpredict/diamond fails": NAMES_THE_STEP,
    "management: GET /models beside workflows": "They are the workflow's own",
    "inference: POST /wfpredict/other": "They are kept",
    "management: POST /models?url=junk.mar": NAMES_THE_FAULT,
    "management: POST /models?url=plain": NAMES_THE_FAULT,
    "management: PUT /models/probe?min_worker=-1": "A count that makes no sense",
    "grpc: RegisterModel {'url': 'probe.mar'}": "The status has the HTTP API's message",
    "grpc: UnregisterModel {'model_name': 'probe'}": "The status has the HTTP API's message",
    "grpc: StreamPredictions no stream": "It gives the one message",
    "grpc: Predictions stream 2": "It gives all the pieces",
}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """Kept apart, since haizen must work without the `ts` package."""
    need(shutil.which("java"), "Java is not installed")
    library("captum")
    folder = tmp_path_factory.mktemp("original")
    install = ["install", "--quiet", "--no-deps", "--target", folder, "torchserve==0.12.0", "setuptools<81"]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    path = f"{sys.prefix}/bin:{os.environ['PATH']}"
    return {
        "command": (sys.executable, folder / "bin" / "torchserve"),
        "env": {"PYTHONPATH": str(folder), "PATH": path},
    }


@pytest.fixture(scope="module")
def archives(tmp_path_factory):
    store = tmp_path_factory.mktemp("archives") / "store"
    archive(store, "probe")
    archive(store, "probe", version="2.0", file="probe2.mar")
    archive(
        store,
        "tuned",
        yaml="minWorkers: 1\nmaxWorkers: 3\nbatchSize: 3\nmaxBatchDelay: 5000\nhandler: {a: 1}",
    )
    (broken := store.with_name("broken.py")).write_text("import no_such_module\n")
    archive(store, "broken", broken)
    (store / "junk.mar").write_text("not a zip")
    (store / "plain").mkdir()
    shutil.copy(PROBE, store / "plain")
    return store


class Transcript(dict):
    def __init__(self, server):
        self.server = server

    def http(self, port, line, note="", shows=(), **options):
        method, path = line.split(" ", 1)
        self.add(
            f"{port}: {line} {note}".strip(),
            getattr(self.server, port).request(method, path, **options),
            shows,
        )

    def add(self, label, response, shows=()):
        assert label not in self
        headers = {name: response.headers.get(name) for name in shows}
        self[label] = response.status_code, steady(response.content), headers

    def do(self, order, note="", **options):
        shows = ("content-type", "x-mine") if order.startswith(("return", "status")) else ()
        self.add(f"handler: {order} {note}".strip(), self.server.do(order, **options), shows)

    def rpc(self, method, *streamed, note="", **fields):
        label = f"grpc: {method} {note or fields}"
        try:
            response = self.server.rpc(method, *streamed, **fields)
        except grpc.RpcError as error:
            self[label] = error.code().name, error.details().split("\n")[0]
        else:
            messages = response if isinstance(response, list) else [response]
            self[label] = [{f.name: steady(value) for f, value in each.ListFields()} for each in messages]


def steady(body):
    """The bytes, without what changes from run to run."""
    body = body if isinstance(body, bytes) else str(body).encode()
    body = re.sub(rb'("(?:pid|memoryUsage)": )-?\d+', rb"\g<1>0", body)
    body = re.sub(rb'"id": "9\d{3}"', b'"id": "9000"', body)
    body = re.sub(rb'"startTime": "\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3}Z"', b'"startTime": ""', body)
    body = re.sub(rb"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", b"UUID", body)
    return re.sub(rb',\n  "cause": ".*"', b"", body).decode("latin-1")


def compare(tmp_path, original, store, calls, properties="", *flags, **options):
    transcripts = []
    for name, how, own in (("original", original, SHORT_LIVED_JVM), ("haizen", {}, "")):
        server = TorchServe(tmp_path / name, f"{own}disable_system_metrics=true\n{properties}", **how)
        shutil.copytree(store, server.store, dirs_exist_ok=True)
        with server.started(*flags, **options):
            transcripts.append(Transcript(server))
            calls(transcripts[-1])
    theirs, ours = transcripts
    assert list(theirs) == list(ours)
    differing = {label: (theirs[label], ours[label]) for label in theirs if theirs[label] != ours[label]}
    unlisted = {label: pair for label, pair in differing.items() if label not in DIFFERENCES}
    if unlisted:
        pytest.fail(
            "\n".join(f"{label}\n{contrast(*pair)}" for label, pair in unlisted.items()), pytrace=False
        )
    assert differing.keys() == DIFFERENCES.keys() & theirs.keys()


def contrast(theirs, ours):
    lines = (re.split(r"\\n|(?<=\)), ", repr(each)) for each in (theirs, ours))
    return "\n".join(line[:300] for line in list(difflib.unified_diff(*lines, n=0, lineterm=""))[2:30])


def test_the_migration_page_has_each_difference():
    differences = PAGE.read_text().partition("## Differences")[2]
    assert [words for words in DIFFERENCES.values() if words not in differences] == []


def inference_calls(calls):
    ask = functools.partial(calls.http, "inference")
    calls.do("", "first")
    for line in (
        "GET /ping",
        "POST /ping",
        "OPTIONS /ping",
        "GET /",
        "GET /nothing",
        "GET /predictions",
        "GET /models",
    ):
        ask(line, shows=("content-type", "pragma", "cache-control", "expires"))
    for line in ("OPTIONS /", "GET /api-description", "OPTIONS /predictions/probe"):
        ask(line)
    for path in (
        "/predictions/probe",
        "/predictions/probe/",
        "/predictions/probe/1.0",
        "/predictions/probe/1.0/a/b",
        "/predictions/probe?q=1",
        "/explanations/probe",
        "/explanations/probe/1.0",
        "/invocations",
        "/invocations?model_name=probe&q=1",
        "/models/probe/invoke?q=1",
        "/probe/predict?q=%C3%A9",
        "/probe/1.0/predict",
        "/v1/models/probe:predict",
        "/v1/models/probe:explain",
        "/v2/models/probe/infer",
        "/v2/models/probe/explain",
        "/predictions/none",
        "/predictions/probe/9",
        "/explanations/none",
        "/invocations?model_name=none",
        "/models/none/invoke",
        "/none/predict",
        "/v1/models/none:predict",
        "/v2/models/none/infer",
        "/wfpredict/none",
    ):
        ask(f"POST {path}", json={"a": 1})
        ask(f"POST {path}", "headers", json={"a": 1}, headers={"X-Do": "headers", "X-Case": "Kept"})
    for method in ("GET", "PUT", "DELETE"):
        ask(f"{method} /predictions/probe")
    form = "application/x-www-form-urlencoded"
    for kind, body in (
        ("application/json", b'{"a": [1, 2.5, null]}'),
        ("application/json; charset=utf-8", b'"\xc3\xa9"'),
        ("application/json", b"{broken"),
        ("application/json", b""),
        ("text/plain", "é".encode()),
        ("text/csv", b"\xff"),
        ("image/jpeg", b"\xff\xd8"),
        ("application/octet-stream", b""),
        (form, b"a=1&b=%C3%A9+x"),
        (form, b"a=1&a=2"),
        (form, b"hello"),
    ):
        ask("POST /predictions/probe", f"{kind} {body}", content=body, headers={"Content-Type": kind})
    files = [
        ("data", ("a.bin", b"\x00\x01")),
        ("json", ("a.json", b'{"a": 1}', "application/json")),
        ("text", ("a.txt", b"words", "text/plain")),
    ]
    ask("POST /predictions/probe", "two files of one name", files=[*files, ("data", ("b.bin", b"\x02"))])
    ask("POST /predictions/probe", "multipart", files=files, data={"field": "value"})
    ask(
        "POST /predictions/probe",
        "multipart headers",
        files=files,
        data={"field": "v"},
        headers={"X-Do": "headers"},
    )
    ask("POST /predictions/probe", "chunked", content=iter([b"ab", b"cd"]))
    ask("POST /predictions/probe", "too large", content=bytes(200_001))
    for order in (
        "return bytes",
        "return text",
        "return none",
        "return nested",
        "return set",
        "raise value",
        "raise memory",
        "raise cuda",
        "refuse 422",
        "refuse 413",
        "tuple",
        "too many",
        "status 201",
        "status 400",
        "stream 3",
        "context",
        "metrics",
    ):
        calls.do(order)
    # The original reads a handler's metrics from its log, some time after the reply.
    wait_until(lambda: "Spread_sum" in calls.server.metrics.get("/metrics").text)
    calls["metrics"] = prometheus_shape(calls.server.metrics.get("/metrics").text)
    calls.http("metrics", "GET /metrics?name[]=Seen")
    calls.http("metrics", "GET /nothing")
    calls.do("crash")
    wait_until(lambda: calls.server.do("").status_code == 200, 60)
    calls.do("large 200001")


def prometheus_shape(text):
    """Each sample's name and labels, its type, and its value if it counts events."""
    types = dict(re.findall(r"^# TYPE (\S+) (\S+)", text, re.MULTILINE))
    samples = re.findall(r"^(\w+)(\{.*\}) (\S+)$", text, re.MULTILINE)
    is_a_count = re.compile(r"ts_inference_requests_total|Seen|Spent|Held|Full|Spread").match
    return sorted(
        (name, labels, types.get(name), value if is_a_count(name) else "") for name, labels, value in samples
    )


def test_the_inference_api(tmp_path, original, archives):
    properties = "metrics_mode=prometheus\nmodel_metrics_auto_detect=true\n"
    properties += "max_request_size=200000\nmax_response_size=200000"
    compare(tmp_path, original, archives, inference_calls, properties, "--models", "probe.mar")


@contextlib.contextmanager
def file_server(folder):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def management_calls(files, calls):
    ask, server = functools.partial(calls.http, "management"), calls.server
    calls.do("", "at the start")
    for line in (
        "GET /",
        "OPTIONS /",
        "GET /api-description",
        "GET /nothing",
        "GET /token",
        "GET /ping",
        "GET /models",
        "PUT /models",
        "DELETE /models",
        "POST /models/probe",
        "GET /models/probe",
        "GET /models/probe/1.0",
        "GET /models/probe?customized=true",
        "GET /models/none",
        "GET /models/probe/9",
        "GET /workflows",
        "GET /workflows/none",
        "DELETE /workflows/none",
        "POST /workflows?url=none.war",
        "POST /models",
        "POST /models?url=none.mar",
        "POST /models?url=../probe.mar",
        "POST /models?url=probe.mar",
        "POST /models?url=junk.mar",
        "POST /models?url=probe2.mar&runtime=cobol",
        "POST /models?url=plain",
        "POST /models?url=https://127.0.0.1/probe.mar",
        "POST /models?url=broken.mar&initial_workers=1",
        "GET /models/broken",
        "POST /models?url=probe2.mar&initial_workers=0&batch_size=2&max_batch_delay=7&response_timeout=33"
        "&startup_timeout=44",
        "GET /models/probe/all",
        "DELETE /models/probe",
        "DELETE /models/probe/9",
        "DELETE /models/none",
        "PUT /models/probe/9/set-default",
        "PUT /models/none/1.0/set-default",
        "PUT /models/probe/2.0/set-default",
    ):
        ask(line)
    calls.do("", "with no worker")
    calls.do("", "with no worker, by version", model="probe/2.0")
    for line in (
        "PUT /models/probe?min_worker=2&max_worker=1",
        "PUT /models/none",
        "PUT /models/probe/9",
        "PUT /models/probe/2.0?min_worker=1&max_worker=4&synchronous=true",
        "GET /models/probe/2.0",
        "PUT /models/probe?synchronous=true",
        "PUT /models/probe?min_worker=1",
        "PUT /models/probe?min_worker=-1",
        "PUT /models/probe?min_worker=1&synchronous=true",
        "DELETE /models/probe/1.0",
        "POST /models?url=tuned.mar&initial_workers=0",
        "GET /models/tuned",
        "POST /models?url=plain&handler=probe.py&model_name=a-folder&initial_workers=0",
        "GET /models?limit=1",
        "GET /models?limit=2&next_page_token=2",
        "GET /models?limit=0",
        "GET /models?limit=x",
        "GET /models?limit=500",
    ):
        if line == "GET /models/tuned":  # TorchServe starts that one's worker after it has replied.
            wait_until(lambda: '"READY"' in server.management.get("/models/tuned").text, 120)
        ask(line)
    for last, note in (("batch", "a batch"), ("raise value", "a batch with one bad request")):
        with ThreadPoolExecutor(3) as threads:
            replies = list(
                threads.map(functools.partial(server.do, model="tuned"), ["batch", "context", last])
            )
        calls[note] = [(each.status_code, steady(each.content)) for each in replies]
    ask(
        "POST /models",
        "as JSON",
        json={"url": "probe.mar", "model_name": "j", "initial_workers": 0, "batch_size": 2},
    )
    ask("POST /models?url=probe.mar&model_name=later&initial_workers=1&synchronous=false")
    calls.do("", "while loading", model="later")
    for note, name in (
        ("a URL", "remote.mar"),
        ("a URL again", "remote.mar"),
        ("a URL that is gone", "none.mar"),
    ):
        calls.add(note, server.register(f"{files}/{name}", model_name="remote", initial_workers=0))
    calls["saved"] = (server.store / "remote.mar").exists()
    ask("DELETE /models/remote")
    calls["removed"] = (server.store / "remote.mar").exists()
    ask("GET /models", "at the end")


def test_the_management_api(tmp_path, original, archives):
    (tmp_path / "files").mkdir()
    shutil.copy(archives / "probe.mar", tmp_path / "files" / "remote.mar")
    listed = {"probe": {"1.0": {"batchSize": 2, "maxBatchDelay": 3, "responseTimeout": 55, "maxWorkers": 5}}}
    with file_server(tmp_path / "files") as files:
        properties = f"allowed_urls={files}/.*\nmodels={json.dumps(listed)}"
        compare(
            tmp_path,
            original,
            archives,
            functools.partial(management_calls, files),
            properties,
            "--models",
            "probe.mar",
        )


def grpc_calls(calls):
    calls.rpc("Predictions", model_name="probe", input={"data": b"\x00\x01", "more": b"{}"})
    calls.rpc("Ping")
    for order in (
        "return text",
        "raise value",
        *(f"refuse {status}" for status in (*range(400, 432), 499, *range(500, 512))),
        "raise memory",
        "status 400",
    ):
        calls.rpc(
            "Predictions", model_name="probe", model_version="1.0", input={"do": order.encode()}, note=order
        )
    for name, version in (("none", ""), ("probe", "9"), ("", "")):
        calls.rpc("Predictions", model_name=name, model_version=version)
    for order in ("raise value", "stream 3"):
        calls.rpc(
            "StreamPredictions", model_name="probe", input={"do": order.encode()}, note=order, timeout=5
        )
    steps = [{"model_name": "steps", "sequence_id": "s", "input": {"data": data}} for data in (b"a", b"b")]
    calls.rpc("RegisterModel", url="steps.mar", initial_workers=1, synchronous=True)
    calls.rpc("StreamPredictions2", *steps, note="a sequence")
    for method, fields in (
        ("RegisterModel", {}),
        ("RegisterModel", {"url": "none.mar"}),
        ("RegisterModel", {"url": "probe.mar"}),
        (
            "RegisterModel",
            {
                "url": "probe2.mar",
                "initial_workers": 1,
                "synchronous": True,
                "batch_size": 2,
                "max_batch_delay": 9,
            },
        ),
        ("ListModels", {}),
        ("ListModels", {"limit": 5}),
        ("DescribeModel", {"model_name": "probe"}),
        ("DescribeModel", {"model_name": "steps"}),
        ("DescribeModel", {"model_name": "probe", "customized": True}),
        ("DescribeModel", {"model_name": "none"}),
        ("ScaleWorker", {"model_name": "probe", "synchronous": True}),
        ("ScaleWorker", {"model_name": "probe"}),
        ("ScaleWorker", {"model_name": "probe", "min_worker": 2, "max_worker": 1}),
        ("ScaleWorker", {"model_name": "none"}),
        ("UnregisterModel", {"model_name": "probe"}),
        ("SetDefault", {"model_name": "probe", "model_version": "9"}),
        ("SetDefault", {"model_name": "probe", "model_version": "2.0"}),
        ("UnregisterModel", {"model_name": "probe", "model_version": "1.0"}),
        ("UnregisterModel", {"model_name": "none"}),
    ):
        calls.rpc(method, **fields)
    calls.server.register("probe.mar", model_name="idle", initial_workers=0)
    calls.rpc("Predictions", model_name="idle", note="with no worker")
    # Last, and each on its own model, since they cost the original its worker.
    calls.server.register("probe.mar", model_name="spare", initial_workers=1)
    calls.rpc("StreamPredictions", model_name="spare", input={"do": b"return text"}, note="no stream")
    calls.rpc("Predictions", model_name="probe", input={"do": b"stream 2"}, note="stream 2")


def test_grpc(tmp_path, original, archives):
    store = shutil.copytree(archives, tmp_path / "store")
    archive(
        store, "steps", yaml="sequenceBatching: true\nsequenceMaxIdleMSec: 5000\nsequenceTimeoutMSec: 60000"
    )
    compare(tmp_path, original, store, grpc_calls, "", "--models", "probe.mar")


def token_calls(calls):
    file = calls.server.folder / "key_file.json"

    def bearer(kind):
        return {"Authorization": f"Bearer {json.loads(file.read_text())[kind]['key']}"}

    keys = json.loads(file.read_text())
    calls["key file"] = (
        file.stat().st_mode & 0o777,
        {kind: (list(each), len(each["key"])) for kind, each in keys.items()},
    )
    for kind in ("inference", "management", "API"):
        calls.http("inference", "POST /predictions/probe", kind, headers=bearer(kind))
        calls.http("inference", "GET /ping", kind, headers=bearer(kind))
        calls.http("management", "GET /models", kind, headers=bearer(kind))
        metadata = [("authorization", bearer(kind)["Authorization"])]
        calls.rpc("Ping", metadata=metadata, note=kind)
        calls.rpc("ListModels", metadata=metadata, note=kind)
    for port, line in (
        ("inference", "GET /ping"),
        ("management", "GET /nothing"),
        ("management", "GET /token?type=inference"),
        ("metrics", "GET /metrics"),
    ):
        calls.http(port, line, "without a key")
    calls.rpc("Ping", note="without a key")
    for line in (
        "POST /models?url=probe2.mar",
        "DELETE /models/probe",
        "PUT /models/probe",
        "GET /token?type=inference",
    ):
        calls.http("management", line, "with the management key", headers=bearer("management"))
    metadata = [("authorization", bearer("management")["Authorization"])]
    calls.rpc("RegisterModel", url="probe2.mar", metadata=metadata, note="with the model API off")
    calls.rpc("UnregisterModel", model_name="probe", metadata=metadata, note="with the model API off")
    for kind, port, path in (("inference", "inference", "/ping"), ("management", "management", "/models")):
        old = bearer(kind)
        calls.http("management", f"GET /token?type={kind}", headers=bearer("API"))
        calls.http(port, f"GET {path}", "with the old key", headers=old)
        calls.http(port, f"GET {path}", "with the new key", headers=bearer(kind))
    calls["a second start"] = calls.server.run("--start", "--model-store", "store").returncode
    calls["stop"] = calls.server.run("--stop").stdout, wait_until(lambda: not file.exists())
    calls["a second stop"] = calls.server.run("--stop").stdout


def test_tokens_and_the_command(tmp_path, original, archives):
    compare(tmp_path, original, archives, token_calls, "", "--models", "probe.mar", usual=["--ncs"])


@pytest.mark.parametrize("envelope", ["body", "json", "kserve", "kservev2"])
def test_envelopes(tmp_path, original, envelope):
    answer = "row['data']" if envelope == "kservev2" else "repr(row)"
    handler = tmp_path / "echo.py"
    handler.write_text(f"def handle(data, context):\n    return data and [{answer} for row in data]\n")
    archive(tmp_path / "store", "echo", handler)
    tensors = [
        {"name": "x", "shape": [2, 2], "datatype": "FP32", "data": [1.5, 2, 3, 4]},
        {"name": "n", "shape": [1], "datatype": "INT64", "data": [7]},
        {"name": "s", "shape": [1], "datatype": "BYTES", "data": ["words"]},
    ]
    bodies = {
        "instances": {"instances": [{"b64": "AAE="}, {"image": {"b64": "AAE="}, "n": 1}]},
        "lists": {"instances": [[1, 2], [3]]},
        "inputs": {"id": "mine", "inputs": tensors},
        "inputs with no id": {"inputs": tensors[:1]},
    }

    def send(calls):
        for note, body in bodies.items():
            if envelope == "kserve" and "inputs" in body:
                continue  # The original calls the handler with None, which this one takes for loading.
            for verb in ("predict", "explain"):
                calls.http("inference", f"POST /v1/models/echo:{verb}", f"{envelope}: {note}", json=body)

    compare(tmp_path, original, tmp_path / "store", send, f"service_envelope={envelope}", "--models", "all")


def test_the_built_in_handlers(tmp_path, original, photos):
    vision_archives(tmp_path / "store")
    photo = photos[1].read_bytes()
    grey = io.BytesIO()
    Image.open(photos[1]).convert("L").save(grey, "JPEG")

    def rounded(response):
        return response.status_code, json.loads(response.text, parse_float=lambda text: round(float(text), 4))

    def send(calls):
        post = calls.server.inference.post
        for model in ("eager", "traced", "onnx", "detector", "segmenter"):
            calls[model] = rounded(post(f"/predictions/{model}", content=photo))
        calls["as a form"] = rounded(post("/predictions/eager", files={"data": photo}))
        encoded = base64.b64encode(photo)
        calls["as base64"] = rounded(
            post("/predictions/eager", content=encoded, headers={"Content-Type": "text/plain"})
        )
        calls["as a list"] = rounded(post("/predictions/traced", json=[[[0.5] * 224] * 224] * 3))
        calls["not an image"] = rounded(post("/predictions/eager", content=b"words"))
        calls["a grey photo"] = rounded(post("/predictions/eager", content=grey.getvalue()))
        explained = post("/explanations/eager", content=photo)
        calls["explained"] = explained.status_code, round(sum(map(sum, explained.json()[0])), 3)

    compare(tmp_path, original, tmp_path / "store", send, "max_response_size=20000000", "--models", "all")


def workflow_calls(calls):
    ask = functools.partial(calls.http, "management")
    for line in (
        "POST /workflows",
        "POST /workflows?url=diamond.war",
        "POST /workflows?url=diamond.war&workflow_name=diamond",
        "POST /workflows?url=fork.war&workflow_name=other",
        "POST /workflows?url=plain.war",
        "POST /workflows?url=circle.war",
        "POST /workflows?url=lacking.war",
        "POST /workflows?url=../diamond.war",
        "GET /workflows",
        "GET /workflows?limit=1&next_page_token=1",
        "GET /workflows/diamond",
        "GET /workflows/other",
        "PUT /workflows/diamond",
    ):
        ask(line)
    ask("GET /models", "beside workflows")
    for name, note, body in (
        ("diamond", "text", {"content": "hello", "headers": {"Content-Type": "text/plain", "X-Mine": "1"}}),
        ("diamond", "JSON", {"json": {"a": [1]}}),
        ("diamond", "a form", {"files": {"data": b"file"}}),
        ("diamond", "fails", {"content": "fail"}),
        ("other", "", {"content": "hello"}),
        ("plain", "", {"content": "hello"}),
        ("none", "", {"content": "hello"}),
    ):
        calls.http("inference", f"POST /wfpredict/{name}", note, **body)
    calls.http("inference", "POST /wfpredict/plain", "its type", shows=["content-type"], content="hello")
    ask("DELETE /workflows/diamond")
    calls.http("inference", "POST /wfpredict/diamond", "unregistered", content="hello")


def test_workflows(tmp_path, original):
    store = workflow_archives(tmp_path / "archives" / "store")
    compare(tmp_path, original, store, workflow_calls, "", "--workflow-store", "store")
