"""Load from wrk."""

import json
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

from servers import Server

HERE = Path(__file__).resolve().parent
WORK = HERE / ".work"
MODELS = WORK / "models"


@dataclass(frozen=True)
class Workload:
    name: str
    clients: int
    files: list[Path]
    content_type: str = "image/jpeg"

    def as_sent_to(self, server: Server) -> tuple[list[Path], str]:
        if not server.multipart:
            return self.files, self.content_type
        files = [MODELS / "multipart" / file.name for file in self.files]
        return files, "multipart/form-data; boundary=haizenbenchmark"


def run_wrk(server: Server, workload: Workload, seconds: int, memory: list[float] | None = None) -> dict:
    files, content_type = workload.as_sent_to(server)
    options = ["-t1", f"-c{workload.clients}", f"-d{seconds}s", "--timeout", "120s", "-s", HERE / "load.lua"]
    options += ["-H", f"Authorization: Bearer {server.key}"] if server.key else []
    wrk = subprocess.Popen(["wrk", *options, server.url, "--", content_type, *files], stdout=subprocess.PIPE)
    while memory is not None and wrk.poll() is None:
        memory.append(server.megabytes())
        time.sleep(0.5)
    figures = json.loads(wrk.communicate()[0].splitlines()[-1])
    if figures["errors"]:
        raise RuntimeError(f"{server.name} failed {figures['errors']} requests of {workload.name}")
    server.post(files[0], content_type)  # Waits out what wrk left in the queue.
    return figures
