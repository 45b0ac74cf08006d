"""The SDK's helpers."""

import os
import socket
import sys

from haizen.host.http import exchange, transport_to


def default_python_path(work_dir: str = ".") -> str:
    return os.pathsep.join([*sys.path, os.path.abspath(work_dir)])  # noqa: PTH100 (a link keeps its own name)


def is_port_in_use(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def validate_server(url: str) -> bool:
    try:
        with transport_to(url) as transport, exchange(transport, "GET", f"{url}/healthcheck", 5) as response:
            return response.status_code == 204
    except ConnectionError:
        return False
