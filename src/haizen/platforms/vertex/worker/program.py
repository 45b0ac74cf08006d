"""The predictor that starts a user's own HTTP program, as Vertex AI starts a container, and calls it."""

import contextlib
import http.client
import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from pathlib import Path

import psutil

from haizen.artifacts.snapshots.guard import check_snapshot
from haizen.core.errors import ModelError, NotReady, SetupError, one_line
from haizen.core.messages import Reply, Request
from haizen.core.predictor import Call, Description, Signature
from haizen.host.lifetime import describe_exit
from haizen.platforms.whole_requests import answer_in_turn

_HEALTH_SECONDS = 10
_FAILURES_IN_A_ROW = 4
# These headers belong to one connection, or to haizen.
_NOT_PASSED_ON = {
    b"authorization", b"connection", b"content-length", b"expect", b"host", b"keep-alive", b"te",
    b"upgrade", b"transfer-encoding", b"accept-encoding", b"x-amz-security-token", b"date", b"server",
    b"x-haizen-version",
}  # fmt: skip
_NETWORK_ERRORS = (OSError, http.client.HTTPException)


class ProgramPredictor:
    description = Description(
        (Signature("program", "request", "reply", reads_instances=True),),
        build="program",
    )

    def __init__(
        self,
        command: Sequence[str],
        folder: str,
        name: str,
        health_route: str | None,
        predict_route: str | None,
        start_timeout: float,
    ) -> None:
        check_snapshot(Path(folder))
        default = f"/v1/endpoints/{name}/deployedModels/1"
        self._health_route, self._predict_route = (
            health_route or default,
            predict_route or f"{default}:predict",
        )
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self._offered_port: int = probe.getsockname()[1]
        self._address = "127.0.0.1", self._offered_port
        # If this worker is killed, the pipe closes, and the shell ends the program and all that it started.
        self._guardian = subprocess.Popen(["/bin/sh", "-c", "read _; kill -KILL 0"], stdin=subprocess.PIPE)
        try:
            self._process = subprocess.Popen(command, cwd=folder, env=self._environment(name, folder))
        except OSError as error:
            raise SetupError(f"cannot run {command[0]!r}: {error.strerror}") from None
        self._wait_until_healthy(start_timeout)
        self._health_problem: str | None = None
        self._this_thread = threading.local()
        for work in (self._end_with_it, self._watch_its_health):
            threading.Thread(target=work, daemon=True).start()

    def _environment(self, name: str, folder: str) -> dict[str, str]:
        ids = dict.fromkeys(("AIP_ENDPOINT_ID", "AIP_MODEL_NAME"), name)
        ids |= dict.fromkeys(("AIP_DEPLOYED_MODEL_ID", "AIP_VERSION_NAME"), "1")
        return os.environ | ids | {
            "AIP_HTTP_PORT": str(self._offered_port),
            "AIP_HEALTH_ROUTE": self._health_route,
            "AIP_PREDICT_ROUTE": self._predict_route,
            "AIP_MODE": "PREDICTION",
            "AIP_MODE_VERSION": "1.0.0",
            "AIP_FRAMEWORK": "CUSTOM_CONTAINER",
            "PWD": folder,
            # This makes `python` the interpreter that has the server's packages.
            "PATH": os.pathsep.join((str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath))),
        }  # fmt: skip

    def _wait_until_healthy(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while (code := self._process.poll()) is None:
            ports = self._listening()
            problem = "it listens on no port"
            # Many programs ignore the offered port. Only a port that this program holds is ever called.
            for port in [self._offered_port] if self._offered_port in ports else sorted(ports):
                self._address = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(ports[port], ports[port]), port
                if not (problem := self._health()):
                    if ports[port] in ("0.0.0.0", "::"):
                        print(f"warning: port {port} of every address reaches the program with no key")
                    return
            if time.monotonic() > deadline:
                raise SetupError(
                    f"the program was not healthy within {seconds:g} s (start_timeout): {problem}"
                )
            time.sleep(0.1)
        raise SetupError(f"the program {describe_exit(code)} before it was healthy; its output is in the log")

    def _listening(self) -> dict[int, str]:
        found: dict[int, str] = {}
        for each in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                sockets = (c.laddr for c in each.net_connections("tcp") if c.status == psutil.CONN_LISTEN)
                found |= {where.port: where.ip for where in sockets if where}
        return found

    def _health(self) -> str:
        """Calls the health route, and returns what is wrong, or "" if the program is healthy."""
        try:
            with contextlib.closing(
                http.client.HTTPConnection(*self._address, _HEALTH_SECONDS)
            ) as connection:
                connection.request("GET", self._health_route)
                status = connection.getresponse().status
        except _NETWORK_ERRORS as error:
            return f"GET {self._health_route} failed: {one_line(error)}"
        return "" if status == 200 else f"GET {self._health_route} answers {status} (health_route)"

    def _end_with_it(self) -> None:
        print(f"the program {describe_exit(self._process.wait())}", flush=True)
        os._exit(1)  # The front replaces this worker, and retries its requests.

    def _watch_its_health(self) -> None:
        """As on Vertex AI, an unhealthy program gets no requests, and is not restarted."""
        failures = 0
        while True:
            time.sleep(_HEALTH_SECONDS)
            problem = self._health()
            failures = failures + 1 if problem else 0
            self._health_problem = problem if failures >= _FAILURES_IN_A_ROW else None

    def predict(self, calls: Sequence[Call], alone: bool) -> list[list[object] | Exception]:
        return answer_in_turn(calls, self._answer)

    def _answer(self, call: Call, request: Request) -> Reply:
        if self._health_problem:
            raise NotReady(f"the program is unhealthy: {self._health_problem}")
        try:
            response = self._post(request)
            body = response.read()
        except (*_NETWORK_ERRORS, ValueError) as error:
            self._this_thread.__dict__.clear()
            time.sleep(0.1)  # If the program has died, this worker ends first, and the request is retried.
            raise ModelError(f"the program gave no reply: {one_line(error)}") from None
        given = [
            (name.lower().encode("latin-1"), value.encode("latin-1")) for name, value in response.getheaders()
        ]
        kind = (response.getheader("content-type") or "application/octet-stream").encode("latin-1")
        return Reply(response.status, [pair for pair in given if pair[0] not in _NOT_PASSED_ON], body, kind)

    def _post(self, request: Request) -> http.client.HTTPResponse:
        headers = {n: v for n, v in request.headers if n.lower() not in _NOT_PASSED_ON and n[:1] != b":"}
        kept: http.client.HTTPConnection | None = getattr(self._this_thread, "connection", None)

        def post(connection: http.client.HTTPConnection) -> http.client.HTTPResponse:
            connection.request("POST", self._predict_route, request.body, headers)  # type: ignore[arg-type]
            return connection.getresponse()

        if kept and kept.sock and _is_open(kept.sock):
            return post(kept)
        self._this_thread.connection = connection = http.client.HTTPConnection(*self._address)
        return post(connection)


def _is_open(connection: socket.socket) -> bool:
    """Whether an idle connection is still open. One that the server has closed reads as end of file."""
    try:
        connection.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
    except BlockingIOError:
        return True
    except OSError:
        pass
    return False
