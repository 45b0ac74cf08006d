"""`Server` runs `haizen serve` on a file that it writes from its steps."""

import atexit
import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

from haizen.host.files import cache_folder
from haizen.host.lifetime import die_with

from .inference import InferenceConfiguration, ServingConfig
from .utils import is_port_in_use, validate_server

_STOP_SECONDS = 10


class Server:
    """A server process that runs until `stop` is called or this program ends."""

    def __init__(
        self,
        inference_config: InferenceConfiguration | None = None,
        serving_config: ServingConfig | None = None,
        steps: Any = None,
        extra_start_args: Any = None,
        config_path: str | None = None,
        jar_path: str | None = None,
        pid_file_path: str | None = None,
        start_timeout: float = 120,
    ) -> None:
        self.config = inference_config or InferenceConfiguration(serving_config=serving_config, steps=steps)
        self.start_timeout = start_timeout
        self.process: subprocess.Popen[bytes] | None = None
        self.file: str | None = None  # A YAML file to serve in place of the steps.

    def start(self, sleep: float | None = None) -> "subprocess.Popen[bytes]":
        """Starts the server, and returns once it answers."""
        if self.process and self.process.poll() is None:
            return self.process
        serving = self.config.serving_config
        if not serving or not serving.http_port:
            raise ValueError("the server needs a ServingConfig with an http_port")
        if is_port_in_use(port := serving.http_port):
            raise RuntimeError(f"port {port} is already in use")
        settings = None if self.file else self._settings(serving)
        self._folder = Path(tempfile.mkdtemp(prefix="haizen-konduit-"))
        # The server gets its own home, without the user's endpoints and keys. Only the cache is shared.
        (self._folder / "cache").symlink_to(cache_folder(""))
        atexit.register(self.stop)
        if settings:
            (self._folder / "konduit.yaml").write_text(
                json.dumps(settings, default=os.fspath, ensure_ascii=False), "utf-8"
            )
        parent, is_main = os.getpid(), threading.current_thread() is threading.main_thread()
        source = f"konduit={self.file or self._folder / 'konduit.yaml'}"
        place = [f"--host={serving.listen_host or 'localhost'}", f"--port={port}"]
        self.process = process = subprocess.Popen(
            [sys.executable, "-P", "-m", "haizen", "serve", source, *place],
            stdin=subprocess.DEVNULL,
            env=os.environ | {"HAIZEN_HOME": str(self._folder)},
            preexec_fn=(lambda: die_with(parent)) if is_main else None,
        )
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(
            serving.listen_host, serving.listen_host or "localhost"
        )
        url, deadline = (
            f"http://{f'[{host}]' if ':' in host else host}:{port}",
            time.monotonic() + self.start_timeout,
        )
        while not validate_server(url):
            if (has_ended := process.poll() is not None) or time.monotonic() > deadline:
                self.stop()
                cause = "its error is above" if has_ended else f"start_timeout is {self.start_timeout:g} s"
                raise RuntimeError(f"the server did not start; {cause}")
            time.sleep(0.05)
        return process

    def _settings(self, serving: ServingConfig) -> dict[str, Any]:
        steps = self.config.steps if isinstance(self.config.steps, list | tuple) else [self.config.steps]
        if not steps or None in steps:
            raise ValueError("the server needs at least one step")
        named = {}
        for number, step in enumerate(steps, 1):
            keys = step.keys()
            named[f"{str(keys['type']).lower()}_{number}"] = keys
        return {"serving": asdict(serving), "steps": named}

    def stop(self) -> None:
        atexit.unregister(self.stop)
        if process := self.process:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_STOP_SECONDS)
            process.kill()
            process.wait()
            shutil.rmtree(self._folder, ignore_errors=True)
