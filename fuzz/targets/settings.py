"""The files of settings that people write. They are only read: nothing that they name is started."""

import json
from collections.abc import Callable
from pathlib import Path

import yaml
from readers import Reader, as_bytes, from_a_file
from support import ROOT

from haizen.client.config import read_declarations
from haizen.compiler.importers.input_shapes import read_input_shapes
from haizen.deploy.edge.group_file import read_group
from haizen.platforms.konduit.config import is_konduits
from haizen.platforms.konduit.translation import read_konduit
from haizen.platforms.torchserve.archive import MANIFEST, open_archive
from haizen.platforms.torchserve.front.configuration import Flags, configure
from haizen.protocols.tfserving.front.config import read_config
from haizen.runtime.pipelines.graph import in_order
from haizen.runtime.pipelines.reading import read_definition
from haizen.serialization.yaml_text import parse_yaml
from haizen.tasks.detect.settings import read_detection

_ENDPOINTS = """\
endpoints:
  a: &a {source: a.onnx, batch_sizes: [1, 2], env: {A: b}, detection: {layout: ssd, labels: {1: a}}}
  b: {sticky: x-user, versions: {old: {<<: *a, weight: 90}, new: {command: [run], shadow: 5}}}
"""
_KONDUIT = """\
serving: {http_port: 1337, input_data_format: JSON, prediction_type: RAW}
steps:
  a: {type: PYTHON, python_code: y = x, python_inputs: {x: STR}, python_outputs: {y: NDARRAY}, python_path: a}
  b: {type: ONNX, model_loading_path: b.onnx, input_names: [y], output_names: [z]}
"""
_GROUP = """\
broker: mqtts://user:word@localhost:8883
name: device
tls: {ca: ca.pem}
models: {m: {source: m.onnx}}
subscriptions:
  - {from: broker, to: m, topic: "in/+/#", reply: "out/{device}/{1}"}
"""
_MODELS = """\
model_config_list { config { name: "a" base_path: "~/a" model_platform: "tensorflow"
  model_version_policy { specific { versions: [1, 2] } } version_labels { key: "new" value: 2 } } }
"""
_PROPERTIES = """\
model_store=.
allowed_urls=file://.*,\\
  s3://a{1,2}
job_queue_size : 10
token_expiration_min=1.5
inference_address=http://127.0.0.1:8080\\u0020$$HOME$$
models={"a": {"1.0": {"marName": "a.mar", "minWorkers": 1}}}
model_snapshot={"models": {"a": {"1.0": {"defaultVersion": true}}}}
"""


def _yaml(name: str, read: Callable[[Path], object], *texts: str) -> Reader:
    """JSON is YAML too, and can be changed one value at a time."""
    return from_a_file(name, read, *texts, *(json.dumps(yaml.safe_load(text)) for text in texts))


def _pipeline(path: Path) -> None:
    value = parse_yaml(path.read_bytes(), path.name)
    in_order((read_konduit if is_konduits(value) else read_definition)(value, path))


_IN_AN_ARCHIVE = {
    MANIFEST: as_bytes({"runtime": "python", "model": {"configFile": "c.yaml", "modelVersion": "1"}}),
    "c.yaml": b"minWorkers: 1\nmaxWorkers: '2'\ndeviceIds: [0]\nhaizen: {retry: no}\nhandler: {a: 1.5}\n",
}


def _archive(changed: dict[str, bytes]) -> None:
    Path("archive/MAR-INF").mkdir(parents=True, exist_ok=True)
    for name, data in (_IN_AN_ARCHIVE | changed).items():
        Path("archive", name).write_bytes(data)
    open_archive(Path("archive"), Path("unused"), "archive").warnings()


READERS = [
    _yaml("haizen.yaml", read_declarations, _ENDPOINTS),
    _yaml("pipeline.yaml", _pipeline, (ROOT / "examples/crowd/pipeline.yaml").read_text(), _KONDUIT),
    _yaml("group.yaml", read_group, _GROUP),
    _yaml("faces.yaml", lambda path: read_detection(str(path)), (ROOT / "examples/faces.yaml").read_text()),
    from_a_file(
        "shapes.json",
        lambda path: read_input_shapes(str(path)),
        [{"name": "x", "shape": [1, 2]}],
        "{'x': (1,)}",
    ),
    from_a_file("models.config", lambda path: read_config(str(path)), _MODELS),
    from_a_file("config.properties", lambda path: configure(Flags(str(path), {}, False)), _PROPERTIES),
    *(
        Reader(f"an archive's {name}", lambda data, name=name: _archive({name: data}), [seed])
        for name, seed in _IN_AN_ARCHIVE.items()
    ),
]
