"""The SDK's helpers."""

import os
import socket
import sys
from http.client import HTTPException
from urllib.request import ProxyHandler, build_opener


def default_python_path(work_dir: str = ".") -> str:
    return os.pathsep.join([*sys.path, os.path.abspath(work_dir)])  # noqa: PTH100 (a link keeps its own name)


def is_port_in_use(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def validate_server(url: str) -> bool:
    try:
        with build_opener(ProxyHandler({})).open(f"{url}/healthcheck", timeout=5) as response:
            return bool(response.status == 204)
    except (OSError, HTTPException):
        return False
