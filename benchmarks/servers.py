"""How each contender starts, and a handle that can pause it while the others are measured."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urljoin

import psutil
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from haizen.artifacts.locate import locate

PEERS = Path(__file__).resolve().parent / "peers"
BIN = Path(sys.executable).parent
MODEL = "hf:timm/resnet50.a1_in1k"
_WAITING_CANNOT_HELP = (401, 403, 413, 415, 422)
_START_SECONDS = 1800


@dataclass
class Server:
    name: str
    command: list[str]
    url: str
    folder: Path
    workers: int = 1
    environment: dict[str, str] = field(default_factory=dict)
    multipart: bool = False
    key: str = ""
    ready_url: str = ""  # For a server that answers before it has chosen its build.

    def launch(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        environment = os.environ | {"PATH": f"{BIN}:{os.environ['PATH']}", "TMPDIR": str(self.folder)}
        with (self.folder / "output.log").open("wb") as log:
            self._process = subprocess.Popen(
                self.command, cwd=self.folder, env=environment | self.environment, stdout=log, stderr=log
            )

    def start(self, body: Path, content_type: str) -> None:
        self.launch()
        self.wait_until(self.is_ready)
        self.wait_until(lambda: self.answers(body, content_type))

    def wait_until(self, condition: Callable[[], bool], interval: float = 0.1) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while self._process.poll() is None and time.monotonic() < deadline:
            if condition():
                return
            time.sleep(interval)
        raise RuntimeError(f"{self.name} did not start; see {self.folder / 'output.log'}")

    def is_ready(self) -> bool:
        if not self.ready_url:
            return True
        with contextlib.suppress(OSError), urllib.request.urlopen(self._request(self.ready_url), timeout=120):
            return True
        return False

    def answers(self, body: Path, content_type: str) -> bool:
        try:
            self.post(body, content_type)
        except OSError as error:
            if isinstance(error, urllib.error.HTTPError) and error.code in _WAITING_CANNOT_HELP:
                raise RuntimeError(f"{self.name} refused the first request: {error.read()!r}") from error
            return False
        return True

    def _request(self, url: str, body: bytes | None = None) -> urllib.request.Request:
        return urllib.request.Request(url, body, {"Authorization": f"Bearer {self.key}"} if self.key else {})

    def post(self, body: Path, content_type: str) -> bytes:
        request = self._request(self.url, body.read_bytes())
        request.add_header("Content-Type", content_type)
        with urllib.request.urlopen(request, timeout=120) as response:
            return response.read()

    def get(self, path: str) -> str:
        with urllib.request.urlopen(self._request(urljoin(self.url, path)), timeout=120) as response:
            return response.read().decode()

    @property
    def log(self) -> list[str]:
        return (self.folder / "output.log").read_text(errors="replace").splitlines()

    def _each_process(self, action: str) -> list:
        results = []
        with contextlib.suppress(psutil.NoSuchProcess, AttributeError):
            root = psutil.Process(self._process.pid)
            for process in [root, *root.children(recursive=True)]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    results.append(getattr(process, action)())
        return results

    def megabytes(self, kind: str = "pss") -> float:
        return sum(getattr(memory, kind) for memory in self._each_process("memory_full_info")) / 1e6

    def pause(self) -> None:
        self._each_process("suspend")

    def resume(self) -> None:
        self._each_process("resume")

    def stop(self) -> None:
        self._each_process("kill")


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def haizen(
    name: str, work: Path, *arguments: str, with_keys: bool = False, route: str = "/predict"
) -> Server:
    """A key is checked in full: it is stored, has a rate, and expires."""
    port = free_port()
    command = [str(BIN / "haizen"), "serve", *arguments, "--port", str(port)]
    environment = {"HAIZEN_HOME": str(work / "home")}
    server = Server(name, command, f"http://127.0.0.1:{port}{route}", work / "run" / name, 1, environment)
    server.ready_url = urljoin(server.url, "/health/ready")
    command.append("--require-keys" if with_keys else "--no-require-keys")
    if with_keys:
        create = [BIN / "haizen", "keys", "create", uuid.uuid4().hex, "--rate", "1e6", "--expires", "1d"]
        made = subprocess.run(
            create, env=os.environ | environment, check=True, capture_output=True, text=True
        )
        server.key = made.stdout.strip()
    return server


def samples_of(metrics: str, name: str) -> list[Sample]:
    families = text_string_to_metric_families(metrics)
    return [each for family in families for each in family.samples if each.name == name]


def build_of(server: Server) -> str:
    """The engine and precision that a haizen runs now."""
    return ", ".join(each.labels["build"] for each in samples_of(server.get("/metrics"), "haizen_build_info"))


def download(source: str) -> None:
    """Fetches a hub model's files into haizen's own cache, and compiles nothing."""
    files = locate(source)
    for name in files.names:
        if name.endswith((".json", ".txt")) or name == "model.safetensors":
            files.path(name)


def with_empty_cache(server: Server, work: Path) -> Server:
    """Gives haizen a new home that has only the downloads of the shared one."""
    home, downloads = server.folder / "home", work / "home" / "cache" / "hub"
    shutil.rmtree(home, ignore_errors=True)
    home.mkdir(parents=True)
    if downloads.exists():
        shutil.copytree(downloads, home / "cache" / "hub", copy_function=os.link)
    server.environment["HAIZEN_HOME"] = str(home)
    return server


def torchserve(
    name: str, work: Path, model: str, workers: int, cores: int, is_haizen: bool = False
) -> Server:
    folder, port = work / "run" / f"{name}-{workers}", free_port()
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.properties").write_text(
        f"inference_address=http://127.0.0.1:{port}\n"
        f"management_address=http://127.0.0.1:{free_port()}\n"
        f"metrics_address=http://127.0.0.1:{free_port()}\n"
        f"grpc_inference_port={free_port()}\ngrpc_management_port={free_port()}\n"
        f"default_workers_per_model={workers}\ndisable_system_metrics=true\n"
    )
    command = [str(BIN / "haizen"), "torchserve"] if is_haizen else [str(BIN / "torchserve")]
    command += ["--foreground", "--ncs", "--disable-token-auth"]
    command += ["--model-store", str(work / "models"), "--models", f"{model}={model}.mar"]
    url = f"http://127.0.0.1:{port}/predictions/{model}"
    # TorchServe needs this to do its best, and haizen divides the cores by itself.
    tuning = {} if is_haizen else {"OMP_NUM_THREADS": str(max(1, cores // workers))}
    return Server(name, command, url, folder, workers, tuning)


def mosec(name: str, work: Path, workers: int, program: str = "mosec_int8.py") -> Server:
    port = free_port()
    command = [sys.executable, str(PEERS / program), "--address", "127.0.0.1", "--port", str(port)]
    command += ["--timeout", "120000", "--log-level", "error", "--path", f"sockets-{port}"]
    environment = {"MODEL": str(work / "models" / "int8.xml"), "WORKERS": str(workers)}
    url = f"http://127.0.0.1:{port}/inference"
    return Server(name, command, url, work / "run" / f"{name}-{workers}", workers, environment)


def tuned_peer(name: str, work: Path, workers: int, settings: dict) -> Server:
    server = mosec(name, work, workers, "mosec_tuned.py")
    server.environment |= {"SETTINGS": json.dumps(settings), "OPENBLAS_NUM_THREADS": "1"}
    return server


def infinity(name: str, work: Path, model: Path, *arguments: str) -> Server:
    """Its settings are the defaults, but for a warm-up that only prints rates."""
    port, folder = free_port(), work / "run" / name
    # Its optimum engine writes into the model's folder.
    model = shutil.copytree(model, folder / "model", dirs_exist_ok=True)
    command = [str(work / "infinity" / "bin" / "infinity_emb"), "v2", "--model-id", str(model), *arguments]
    command += ["--served-model-name", "model", "--no-vector-disk-cache", "--no-model-warmup"]
    command += ["--host", "127.0.0.1", "--port", str(port), "--log-level", "warning"]
    environment = dict.fromkeys(("DO_NOT_TRACK", "HF_HUB_OFFLINE", "ORT_DISABLE_TELEMETRY"), "1")
    environment["HF_HOME"] = str(folder)
    return Server(name, command, f"http://127.0.0.1:{port}/embeddings", folder, 1, environment)


def litserve(name: str, work: Path, workers: int) -> Server:
    port = free_port()
    environment = {
        "MODEL": str(work / "models" / "resnet50.onnx"),
        "WORKERS": str(workers),
        "PORT": str(port),
    }
    command, url = [sys.executable, str(PEERS / "litserve_onnx.py")], f"http://127.0.0.1:{port}/predict"
    return Server(
        name, command, url, work / "run" / f"{name}-{workers}", workers, environment, multipart=True
    )
