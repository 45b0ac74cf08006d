"""Make archives with the real archiver, and run `haizen torchserve`, or TorchServe itself, on free ports."""

import contextlib
import functools
import importlib
import os
import queue
import shutil
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import grpc
import httpx
import psutil
from support import HAIZEN, ROOT, TRUSTING_NOBODY, free_port, is_gone, wait_until

FILES = ROOT / "tests/files/torchserve"
PROBE = FILES / "probe.py"


def archive(store, name, handler=PROBE, *options, version="1.0", yaml=None, file=None):
    """`file` renames the .mar, so that two versions can share a store."""
    store.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        if yaml:
            Path(scratch, "model-config.yaml").write_text(yaml)
            options += ("--config-file", Path(scratch, "model-config.yaml"))
        archiver = Path(sys.executable).with_name("torch-model-archiver")
        command = [archiver, "--model-name", name, "--version", version, "--handler", handler, *options]
        Path(scratch, "out").mkdir()
        subprocess.run(
            [*command, "--export-path", Path(scratch, "out")],
            check=True,
            env=os.environ | {"TMPDIR": scratch},
        )
        (made,) = Path(scratch, "out").iterdir()
        return Path(shutil.move(made, store / (file or made.name)))


class TorchServe:
    """One working folder, with its own ports and pid file."""

    def __init__(self, folder, properties="", command=(HAIZEN, "torchserve"), env=None):
        self.folder, self.store, self._command = folder, folder / "store", command
        for each in (self.store, folder / "tmp"):
            each.mkdir(parents=True, exist_ok=True)
        self.env = os.environ | {"TMPDIR": str(folder / "tmp")} | (env or {})
        self.ports = {}
        while len(set(self.ports.values())) < 5:
            self.ports = {
                name: free_port()
                for name in ("inference", "management", "metrics", "grpc_inference", "grpc_management")
            }
        self.addresses = "".join(
            f"{name}_port={port}\n" if "grpc" in name else f"{name}_address=http://127.0.0.1:{port}\n"
            for name, port in self.ports.items()
        )
        self.config = folder / "config.properties"
        self.config.write_text(f"{self.addresses}default_workers_per_model=1\n{properties}\n")
        self.inference, self.management, self.metrics = (
            httpx.Client(base_url=f"http://127.0.0.1:{self.ports[name]}", timeout=180, verify=TRUSTING_NOBODY)
            for name in ("inference", "management", "metrics")
        )

    def run(self, *flags):
        """Its output goes to a file, since TorchServe itself would hold a pipe open."""
        with tempfile.TemporaryFile("w+") as output:
            command = [*self._command, *map(str, flags)]
            status = subprocess.run(
                command, cwd=self.folder, env=self.env, stdout=output, stderr=output, timeout=300
            )
            output.seek(0)
            return subprocess.CompletedProcess(command, status.returncode, output.read())

    @contextlib.contextmanager
    def started(self, *flags, usual=("--ncs", "--dt", "--enable-model-api"), until_healthy=True):
        finished = self.run("--start", "--model-store", "store", *usual, *flags)
        assert finished.returncode == 0, finished.stdout
        self.said, front = finished.stdout, self.front
        try:
            wait_until(
                lambda: self.ping() in ((200, 400) if until_healthy else (200, 400, 500)), 180, lasts=True
            )
            yield self
        finally:
            family = [] if is_gone(front) else [front, *front.children(recursive=True)]
            for process in family:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            wait_until(lambda: all(map(is_gone, family)))

    @property
    def front(self):
        return psutil.Process(int((self.folder / "tmp" / ".model_server.pid").read_text()))

    def log(self, name="ts"):
        return (self.folder / "logs" / f"{name}_log.log").read_text()

    def ping(self):
        with contextlib.suppress(httpx.TransportError):
            return self.inference.get("/ping").status_code

    def do(self, order, model="probe", body=b"x", **headers):
        return self.inference.post(f"/predictions/{model}", content=body, headers={"X-Do": order, **headers})

    def register(self, url, **parameters):
        return self.management.post("/models", params={"url": str(url), **parameters})

    def describe(self, model):
        return self.management.get(f"/models/{model}").json()[0]

    def names(self):
        return [each["modelName"] for each in self.management.get("/models").json()["models"]]

    def rpc(self, method, *streamed, metadata=(), timeout=60, **fields):
        """Calls with stubs compiled from .proto files, as clients do."""
        for name, service in (
            ("inference", "InferenceAPIsServiceStub"),
            ("management", "ManagementAPIsServiceStub"),
        ):
            messages, stubs = grpc_modules(name)
            described = messages.DESCRIPTOR.services_by_name[
                service.removesuffix("Stub")
            ].methods_by_name.get(method)
            if described:
                make = described.input_type._concrete_class
                with grpc.insecure_channel(f"127.0.0.1:{self.ports[f'grpc_{name}']}") as channel:
                    call = getattr(getattr(stubs, service)(channel), method)
                    call = functools.partial(call, metadata=metadata, timeout=timeout, wait_for_ready=True)
                    if streamed:
                        return _take_turns(call, [make(**each) for each in streamed])
                    response = call(make(**fields))
                    return list(response) if described.server_streaming else response
        raise LookupError(method)


def _take_turns(call, requests):
    outgoing = queue.Queue()
    incoming = call(iter(outgoing.get, None))
    try:
        return [outgoing.put(request) or next(incoming) for request in requests]
    finally:
        outgoing.put(None)


@functools.cache
def grpc_modules(name):
    with tempfile.TemporaryDirectory() as folder:
        options = [f"-I{FILES}", f"--python_out={folder}", f"--grpc_python_out={folder}", f"{name}.proto"]
        subprocess.run([sys.executable, "-m", "grpc_tools.protoc", *options], check=True)
        sys.path.insert(0, folder)
        try:
            return importlib.import_module(f"{name}_pb2"), importlib.import_module(f"{name}_pb2_grpc")
        finally:
            sys.path.remove(folder)


def vision_archives(store):
    """One small network as eager, TorchScript and ONNX, and a detector and a segmenter."""
    import json
    import runpy

    import torch

    torch.manual_seed(0)
    net, parts = (
        runpy.run_path(FILES / "tiny_net.py", run_name="net")["TinyNet"]().eval(),
        store.with_name("parts"),
    )
    parts.mkdir()
    example = torch.zeros(1, 3, 224, 224)
    torch.save(net.state_dict(), parts / "weights.pth")
    torch.jit.trace(net, example).save(parts / "traced.pt")
    torch.onnx.export(
        net,
        (example,),
        parts / "net.onnx",
        dynamo=False,
        input_names=["pixels"],
        dynamic_axes={"pixels": [0]},
    )
    labels = parts / "index_to_name.json"
    labels.write_text(json.dumps({str(n): [f"n{n}", f"class {n}"] for n in range(10)}))
    named = ("--extra-files", labels)
    eager = ("--model-file", FILES / "tiny_net.py", "--serialized-file", parts / "weights.pth")
    archive(store, "eager", "image_classifier", *eager, *named)
    archive(
        store,
        "traced",
        "image_classifier",
        "--serialized-file",
        parts / "traced.pt",
        "--archive-format",
        "tgz",
    )
    onnx = ("--serialized-file", parts / "net.onnx", *named)
    archive(
        store,
        "onnx",
        FILES / "onnx_handler.py",
        *onnx,
        "--archive-format",
        "no-archive",
        yaml="handler: {profile: true}",
    )
    archive(store, "detector", "object_detector", "--model-file", FILES / "tiny_detector.py", *named)
    archive(store, "segmenter", "image_segmenter", "--model-file", FILES / "tiny_segmenter.py")
    return net, parts


WORKFLOWS = {
    "diamond": """
        models:
          batch-size: 2
          max-batch-delay: 5
          left: {url: node.mar}
          right: {url: node.mar, batch-size: 1, timeout-ms: 1000}
        dag:
          prepare: [left, right]
          left: [join]
          right: [join]
        """,
    "fork": "models: {left: {url: node.mar}}\ndag: {prepare: [left, join]}",
    "plain": "models: {left: {url: node.mar}}\ndag: {prepare: [left], left: [words]}",
    "circle": "models: {left: {url: node.mar}}\ndag: {prepare: [left], left: [join], join: [left]}",
    "lacking": "models: {left: {url: none.mar}}\ndag: {prepare: [left]}",
}


def workflow_archives(store):
    """With the real archiver."""
    archive(store, "node", nodes := FILES / "workflow_nodes.py")
    for name, spec in WORKFLOWS.items():
        (file := store.with_name(f"{name}.yaml")).write_text(textwrap.dedent(spec))
        named = ["--workflow-name", name, "--spec-file", file, "--handler", nodes, "--export-path", store]
        with tempfile.TemporaryDirectory() as scratch:
            archiver = Path(sys.executable).with_name("torch-workflow-archiver")
            subprocess.run([archiver, *named], check=True, env=os.environ | {"TMPDIR": scratch})
    return store
