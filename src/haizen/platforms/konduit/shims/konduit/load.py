"""A server and a client from a YAML file."""

import os
from pathlib import Path
from typing import Any

from haizen.platforms.konduit.config import serving_in
from haizen.serialization.yaml_text import parse_yaml

from .client import Client
from .inference import ServingConfig
from .server import Server


def _read(file_path: str) -> dict[str, Any]:
    value = parse_yaml(Path(file_path).read_bytes(), Path(file_path).name)
    if not isinstance(value, dict):
        raise ValueError(f"{file_path} must hold `serving:` and `steps:`")
    return value


def server_from_file(file_path: str, start_server: bool = True, use_yaml: bool = True) -> Server:
    serving = serving_in(_read(file_path))
    server = Server(serving_config=ServingConfig(serving.http_port, serving.listen_host))
    server.file = os.path.abspath(file_path)  # noqa: PTH100 (a link keeps its own name)
    if start_server:
        server.start()
    return server


def client_from_file(file_path: str, use_yaml: bool = True) -> Client:
    value = _read(file_path)
    serving, own = serving_in(value), value.get("client") or {}
    usual: dict[str, Any] = {
        "input_data_format": serving.input_data_format,
        "output_data_format": serving.output_data_format,
    }
    usual["port"] = serving.http_port
    return Client(**{**usual, **own})


def from_file(file_path: str, start_server: bool = True, use_yaml: bool = True) -> tuple[Server, Client]:
    return server_from_file(file_path, start_server), client_from_file(file_path)
