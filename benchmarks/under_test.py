"""A haizen of its own for a trial of reliability, with its own home and temporary folder."""

import contextlib
import os
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil
from servers import BIN, free_port, samples_of

_START_SECONDS = 1800


@dataclass
class UnderTest:
    folder: Path
    process: psutil.Popen
    port: int
    grpc_port: int

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    @property
    def log(self) -> str:
        return (self.folder / "output.log").read_text(errors="replace")

    def get(self, path: str) -> str:
        with urllib.request.urlopen(self.url + path, timeout=30) as reply:
            return reply.read().decode()

    def metric(self, name: str) -> float:
        return sum(each.value for each in samples_of(self.get("/metrics"), name))

    def workers(self) -> list[psutil.Process]:
        found = []
        for child in self.process.children():
            with contextlib.suppress(psutil.NoSuchProcess):
                found += [child] * ("haizen.runtime.worker" in child.cmdline())
        return found

    def wait_until_ready(self) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while self.process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError):
                self.get("/health/ready")
                return
            time.sleep(0.25)
        raise RuntimeError(f"haizen did not start:\n{self.log[-3000:]}")


@contextlib.contextmanager
def new_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="haizen-trial-") as folder:
        yield Path(folder)


@contextlib.contextmanager
def started(folder: Path, *arguments: object, descriptors: int | None = None) -> Iterator[UnderTest]:
    """It may not be ready yet."""
    port, grpc_port = free_port(), free_port()
    (folder / "tmp").mkdir(exist_ok=True)
    own = {"HAIZEN_HOME": str(folder / "home"), "TMPDIR": str(folder / "tmp"), "HAIZEN_QUICK_TIMING": "1"}
    limited = ["sh", "-c", f'ulimit -n {descriptors} && exec "$@"', "sh"] if descriptors else []
    command = [*limited, BIN / "haizen", "serve", *arguments, "--port", port, "--grpc-port", grpc_port]
    with (folder / "output.log").open("wb") as log:
        process = psutil.Popen(
            list(map(str, command)), env=os.environ | own, stdout=log, stderr=subprocess.STDOUT
        )
    try:
        yield UnderTest(folder, process, port, grpc_port)
    finally:
        process.kill()  # Its workers die with it.
        process.wait()


def megabytes(processes: list[psutil.Process], kind: str) -> float:
    """`kind` is "rss", or "pss", which shares each library between those that use it."""
    total = 0
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            total += getattr(process.memory_full_info() if kind == "pss" else process.memory_info(), kind)
    return total / 1e6


def milliseconds(seconds: list[float], share: float) -> str:
    return f"{1000 * sorted(seconds)[int(share * (len(seconds) - 1))]:,.1f}" if seconds else "-"
