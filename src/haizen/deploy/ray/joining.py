"""Connects this process to Ray. The front never does so, as Ray may end a process that loses its cluster."""

import contextlib
import functools
import logging
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from haizen.core.errors import SetupError, one_line
from haizen.deploy.ray import messages
from haizen.host import cpu
from haizen.host.child import explain
from haizen.host.files import home_folder
from haizen.host.lifetime import die_with
from haizen.host.quiet import debugging
from haizen.host.scratch import Scratch
from haizen.runtime import framing

# The object store can be small: only model files and a job's records pass through, and it spills to disk.
_STORE_BYTES = 512 << 20
# Reserving a little CPU keeps a worker off the nodes that offer none, which are the head and the fronts.
_LEAST_CPU = 0.01
_LONGEST_FOLDER = 36  # Ray adds 70 characters to this path for its unix sockets, whose length is limited.
_CONNECT_SECONDS = 10
_JOIN_SECONDS = 120
_QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0"}
_PRIVATE = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Despite its name, this keeps Ray on loopback on Linux too.
    "RAY_AUTH_MODE": "token",
    "RAY_worker_niceness": "0",
}


def run_joined(work: Callable[[socket.socket], None]) -> None:
    """The main function of a process that a `Driver` started. Ray must not have been imported yet."""
    front, descriptor, address = sys.argv[1:]
    die_with(int(front))
    connection = socket.socket(fileno=int(descriptor))
    connection.set_inheritable(False)
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(_joined(address))
        except Exception as error:
            connection.sendall(framing.frame((messages.FAILED, explain(error))))
            return
        connection.sendall(framing.frame((messages.JOINED, "")))
        work(connection)


@contextlib.contextmanager
def _joined(address: str) -> Iterator[None]:
    os.environ.update(_QUIET, HAIZEN_HOME=str(home_folder()))
    os.chdir("/")  # Ray would put the working directory on its actors' import path.
    if address == "local":
        os.environ.update(_PRIVATE, RAY_AUTH_TOKEN=secrets.token_hex(32))
    import ray

    with contextlib.ExitStack() as stack:
        stack.callback((scratch := Scratch()).remove)
        folder = str(scratch.new_path())
        own: dict[str, Any] = {"_temp_dir": folder} if len(folder) <= _LONGEST_FOLDER else {}
        if address == "local":
            # Ray's dashboard queries the clouds' metadata addresses whatever the settings, so it is disabled.
            ray._private.node.Node.start_api_server = lambda *_, **__: None
            own |= {"num_cpus": cpu.cores(), "object_store_memory": _STORE_BYTES, "include_dashboard": False}
        elif address == "auto":
            own = {}
        else:
            _check_that_it_listens(address)
            stack.enter_context(_as_a_node(address, own.get("_temp_dir")))
        try:
            level = logging.INFO if debugging() else logging.ERROR
            ray.init(address, logging_level=level, log_to_driver=debugging(), **own)
        except Exception as error:
            raise SetupError(f"cannot join Ray at {address}: {one_line(error)}") from None
        stack.callback(ray.shutdown)
        yield


def _check_that_it_listens(address: str) -> None:
    """Fails early on an unreachable address, which Ray would retry for minutes."""
    try:
        parts = urlsplit(f"//{address}")
        if "://" in address or not parts.hostname or not parts.port:
            raise ValueError
        socket.create_connection((parts.hostname, parts.port), _CONNECT_SECONDS).close()
    except ValueError:
        raise SetupError(
            f"--ray takes the head's HOST:PORT, as in 10.0.0.1:6379, or auto, or local; got {address!r}"
        ) from None
    except OSError as error:
        raise SetupError(f"cannot reach Ray's head at {address}: {error.strerror or error}") from None


@contextlib.contextmanager
def _as_a_node(address: str, folder: str | None) -> Iterator[None]:
    """Starts a Ray node that takes no work, since a Ray driver needs a node on its own machine."""
    command = [sys.executable, "-P", "-m", "ray.scripts.scripts", "start", f"--address={address}", "--block"]
    command += ["--num-cpus=0", "--num-gpus=0", f"--object-store-memory={_STORE_BYTES}"]
    command += ["--dashboard-agent-listen-port=0", "--min-worker-port=0", "--max-worker-port=0"]
    command += [f"--temp-dir={folder}"] if folder else []
    with tempfile.NamedTemporaryFile() as log:
        node = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env=os.environ | {"PYTHONUNBUFFERED": "1"},
            preexec_fn=functools.partial(die_with, os.getpid()),
        )
        try:
            deadline = time.monotonic() + _JOIN_SECONDS
            while "Ray runtime started" not in (said := Path(log.name).read_text(errors="replace")):
                if node.poll() is not None or time.monotonic() > deadline:
                    cause = " ".join(said.rpartition("Error: ")[2].split())[-600:] or "it did not answer"
                    raise SetupError(f"cannot join Ray at {address}: {cause}")
                time.sleep(0.1)
            yield
        finally:
            node.terminate()
            node.wait()


def actor_options(resources: Mapping[str, float]) -> dict[str, Any]:
    named = {name: amount for name, amount in resources.items() if name not in ("CPU", "GPU", "memory")}
    options = {"num_cpus": resources.get("CPU", _LEAST_CPU), "num_gpus": resources.get("GPU", 0)}
    options |= {"memory": int(resources["memory"])} if "memory" in resources else {}
    return options | {"resources": named, "scheduling_strategy": "SPREAD"}


def nodes_that_work() -> int:
    import ray

    return sum(node["Alive"] and "CPU" in node["Resources"] for node in ray.nodes())


def describe_error(error: BaseException) -> str:
    """Describes a failure on a node, without the tracebacks that Ray wraps it in."""
    if "No module named 'haizen" in str(error):
        return "haizen is not installed on the node that Ray chose; every node needs it"
    if cause := getattr(error, "cause", None):
        return describe_error(cause)
    lines = str(error).strip().splitlines() or [type(error).__name__]
    return lines[-1].rpartition("SetupError: ")[2][:600]
