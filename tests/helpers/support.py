"""Run haizen as users do."""

import contextlib
import importlib.util
import json
import os
import socket
import ssl
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import msgspec
import psutil
import pytest
from every_process_coverage import IS_MEASURING, SAVE_SECONDS
from prometheus_client.parser import text_string_to_metric_families

from haizen.runtime.bundles.manifest import Build

ROOT = Path(__file__).resolve().parents[2]
HELPERS, FILES = ROOT / "tests/helpers", ROOT / "tests/files"
SHARED = ROOT.parent / "shared"
HAIZEN = str(Path(sys.executable).with_name("haizen"))
FULL_TIMING = {"HAIZEN_QUICK_TIMING": "0"}
# Without this, each client of a plain HTTP server would first read all the system's certificates.
TRUSTING_NOBODY = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


def need(condition, reason):
    if not condition:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def library(name):
    need(importlib.util.find_spec(name), f"{name} is not installed")
    return importlib.import_module(name)


def uv(*arguments):
    """uv reads none of pip's settings, so it is told of a mirror. Its cache spares most of an install."""
    index = {"UV_INDEX_URL": url} if (url := os.environ.get("PIP_INDEX_URL")) else {}
    command = [sys.executable, "-m", "uv", *map(str, arguments)]
    finished = subprocess.run(command, capture_output=True, text=True, env=index | dict(os.environ))
    assert finished.returncode == 0, finished.stderr


def haizen(*arguments, env=None, program=HAIZEN, **options):
    command = [program, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | (env or {}), **options)


def succeed(*arguments, **options):
    finished = haizen(*arguments, **options)
    assert finished.returncode == 0, finished.stderr
    return finished


def predictions(*arguments, **options):
    return [json.loads(line) for line in succeed("predict", *arguments, **options).stdout.splitlines()]


def compile_report(*arguments, **options):
    """The report's candidates by name, and the whole report."""
    report = json.loads(succeed("compile", "--json", *arguments, **options).stdout)
    return {msgspec.convert(each["build"], Build).name: each for each in report["candidates"]}, report


def error_line(*arguments, **options):
    """The command must fail, and say nothing but one line of error after any lines of progress."""
    finished = haizen(*arguments, timeout=300, **options)
    *progress, last = finished.stderr.splitlines()
    assert finished.returncode != 0
    assert last.startswith("haizen: error: ")
    assert "HAIZEN_DEBUG" not in last
    assert all(line.startswith("haizen: ") and "error" not in line for line in progress), finished.stderr
    return last


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def wait_until(condition, seconds=30, lasts=False, pause=0.02):
    """A condition that `lasts` cannot be missed, so it is asked ever less often, which spares the CPU."""
    start = time.monotonic()
    while not (result := condition()):
        waited = time.monotonic() - start
        assert waited < seconds, "waited in vain"
        time.sleep(pause + min(lasts * waited / 20, 1))
    return result


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class RunningServer:
    expects_tracebacks = False  # Those of a handler that fails on purpose.

    def __init__(self, process, port, log):
        self.process, self.port, self._log = process, port, log
        self.url = f"http://127.0.0.1:{port}"
        limits = httpx.Limits(max_connections=None)
        self.client = httpx.Client(base_url=self.url, timeout=120, limits=limits, verify=TRUSTING_NOBODY)
        self.get = self.client.get

    def post(self, body=None, path="/predict", **options):
        return self.client.post(path, content=body, **options)

    def answer(self, *arguments, **options):
        response = self.post(*arguments, **options)
        assert response.status_code == 200, response.text
        return response.json()

    @property
    def log(self):
        return Path(self._log.name).read_text()

    def status_of(self, path):
        assert self.process.poll() is None, self.log
        with contextlib.suppress(httpx.TransportError):
            return self.get(path).status_code

    def children(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def metric(self, name, **labels):
        samples = (
            s for family in text_string_to_metric_families(self.get("/metrics").text) for s in family.samples
        )
        return sum(s.value for s in samples if s.name == name and labels.items() <= s.labels.items())

    def connect(self):
        return socket.create_connection(("127.0.0.1", self.port), timeout=30)

    def send_raw(self, body, headers=""):
        """Sends a request and returns the open socket, without reading the reply."""
        connection = self.connect()
        head = f"POST /predict HTTP/1.1\r\nHost: localhost\r\n{headers}Content-Length: {len(body)}\r\n\r\n"
        connection.sendall(head.encode() + body)
        return connection


@contextlib.contextmanager
def serve(*arguments, until="/health/ready", env=None, program=HAIZEN, cwd=None, grpc=False):
    with socket.create_server(("127.0.0.1", 0)) as held:
        port, grpc_port = free_port(), held.getsockname()[1]
    command = [program, "serve", *map(str, arguments), "--port", str(port)]
    command += ["--grpc-port", str(grpc_port)] * grpc
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | (env or {}), cwd=cwd)
        server = RunningServer(process, port, log)
        server.grpc_address = f"127.0.0.1:{grpc_port}"
        try:
            wait_until(lambda: server.status_of(until) == 200, seconds=800, lasts=True)
            yield server
            assert server.expects_tracebacks or "Traceback" not in server.log, server.log
        finally:
            server.client.close()
            time.sleep(2 * SAVE_SECONDS if IS_MEASURING else 0)
            process.kill()
            process.wait()


def message_of(response, status):
    assert response.status_code == status, response.text
    assert response.json()["error"].keys() == {"code", "message"}
    return response.json()["error"]["message"]


def plain_message_of(response, status):
    """For the protocols whose error is one string."""
    assert response.status_code == status, response.text
    assert response.json().keys() == {"error"}
    return response.json()["error"]
