"""A collector of traces, a real Prometheus, and models that are worth watching."""

import contextlib
import gzip
import http.server
import json
import shutil
import subprocess
import threading
from dataclasses import dataclass, field

import grpc
import httpx
import numpy as np
import yaml
from managed import model
from models import save_graph
from support import HELPERS, ROOT, free_port, library, need, wait_until

from haizen.protocols.protos import inference

MONITORING = ROOT / "monitoring"

HANDLER = """
    import os
    import haizen

    def predict(x: float):
        print("asked for", x)
        if x == 400:
            raise haizen.BadInput("not that one")
        if x == 500:
            raise ValueError("as ordered")
        if x == 666:
            os._exit(3)
        return 2 * x
    """


def pipeline(folder):
    """Two branches, one of them in another worker, and a compiled model."""
    model(folder, HANDLER, "handler.py")
    shutil.copy(HELPERS / "pipeline_steps.py", folder / "steps.py")
    scorer(folder / "scorer.onnx", width=2)
    steps = {
        "near": {"source": "steps.py:double", "inputs": "input"},
        "far": {"source": "handler.py", "inputs": "input", "separate": True},
        "sum": {"source": "steps.py:add", "inputs": {"x": "near", "y": "far"}},
        "pair": {"source": "steps.py:pair"},
        "scores": {"source": "scorer.onnx", "inputs": {"x": "pair"}},
    }
    graph = {"inputs": {"input": "number"}, "steps": steps, "outputs": "sum"}
    (folder / "pipeline.yaml").write_text(yaml.safe_dump(graph, sort_keys=False))
    return folder / "pipeline.yaml"


def scorer(path, width=4):
    return save_graph(path, f"(float[N, {width}] x) => (float[N, {width}] y) {{ y = Add(x, x) }}")


def rows(count, seed, mean=0):
    return np.random.default_rng(seed).normal(mean, 1, (count, 1, 4)).round(4).tolist()


def write_lines(path, values):
    path.write_text("".join(json.dumps(each) + "\n" for each in values))
    return path


def infer(server, name, x, **metadata):
    """Over Open Inference's gRPC. Returns the status and the trailers."""
    given = {"name": "x", "datatype": "FP32", "shape": [1], "contents": {"fp32_contents": [x]}}
    request = inference.ModelInferRequest(model_name=name, inputs=[given]).SerializeToString()
    with grpc.insecure_channel(server.grpc_address) as channel:
        method = channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")
        call = method.future(request, metadata=list(metadata.items()))
        return call.code().name, dict(call.trailing_metadata())


@dataclass
class Span:
    name: str
    id: str
    parent: str
    trace: str
    state: str
    start: int
    end: int
    has_failed: bool
    attributes: dict
    children: list = field(default_factory=list)

    @property
    def names(self):
        return [each.name for each in self.children]

    def __getitem__(self, name):
        (found,) = (each for each in self.children if each.name == name)
        return found

    def family(self):
        return [self, *(one for each in self.children for one in each.family())]


def _values(attributes):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in attributes}


class Collector(http.server.ThreadingHTTPServer):
    """Takes OTLP over HTTP, and reads it with OpenTelemetry's own messages."""

    def __init__(self):
        library("opentelemetry.sdk")
        super().__init__(("127.0.0.1", 0), _Export)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.spans, self.exports, self.resource, self.status = [], [], {}, 200
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def __exit__(self, *failure):
        self.shutdown()
        self.server_close()

    def take(self, body):
        from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

        for group in ExportTraceServiceRequest.FromString(body).resource_spans:
            self.resource = _values(group.resource.attributes)
            for span in (span for scope in group.scope_spans for span in scope.spans):
                ids = span.span_id.hex(), span.parent_span_id.hex(), span.trace_id.hex(), span.trace_state
                times = span.start_time_unix_nano, span.end_time_unix_nano
                has_failed = span.status.code == span.status.STATUS_CODE_ERROR
                self.spans.append(Span(span.name, *ids, *times, has_failed, _values(span.attributes)))

    def tree(self, trace):
        """The server's span of a trace that reached a model, with all that is under it."""

        def root():
            spans = sorted((each for each in self.spans if each.trace == trace), key=lambda each: each.start)
            for span in spans:
                span.children = [each for each in spans if each.parent == span.id]
            roots = [each for each in spans if "haizen.request_id" in each.attributes]
            return roots and roots[0].children and len(roots[0].family()) == len(spans) and roots[0]

        return wait_until(root)


class _Export(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        self.server.exports.append((self.path, self.headers, body))
        if self.server.status == 200:
            self.server.take(gzip.decompress(body) if self.headers["content-encoding"] == "gzip" else body)
        self.send_response(self.server.status)
        self.send_header("content-length", "0")
        self.end_headers()

    def log_message(self, *words):
        pass


class Prometheus:
    def __init__(self, port):
        self._client = httpx.Client(base_url=f"http://127.0.0.1:{port}/api/v1", timeout=60)

    def get(self, path, **parameters):
        reply = self._client.get(path, params=parameters)
        assert reply.status_code == 200, reply.text
        return reply.json()["data"]

    def query(self, expression):
        """Each series' labels and value."""
        found = self.get("/query", query=expression)["result"]
        return [(each["metric"], float(each["value"][1])) for each in found]

    def is_up(self):
        with contextlib.suppress(httpx.TransportError):
            return self._client.get("/query", params={"query": "1"}).status_code == 200


@contextlib.contextmanager
def prometheus(folder, targets):
    """With the configuration and the rules that are shipped, but quicker."""
    need(shutil.which("prometheus"), "Prometheus is not installed")
    config = yaml.safe_load((MONITORING / "prometheus.yml").read_text())
    config["global"] = {"scrape_interval": "250ms", "evaluation_interval": "500ms"}
    config["scrape_configs"][0] |= {"static_configs": [{"targets": targets}]}
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    shutil.copy(MONITORING / "alerts.yml", folder)
    port = free_port()
    with (folder / "prometheus.log").open("w") as log:
        command = ["prometheus", "--config.file=prometheus.yml", "--storage.tsdb.path=data"]
        process = subprocess.Popen(
            [*command, f"--web.listen-address=127.0.0.1:{port}"], cwd=folder, stdout=log, stderr=log
        )
    try:
        running = Prometheus(port)
        wait_until(lambda: process.poll() is not None or running.is_up())
        assert process.poll() is None, (folder / "prometheus.log").read_text()
        yield running
    finally:
        process.kill()
        process.wait()
