"""An archive's files run their handler, whether they are packed, in a folder or under a bucket's prefix."""

import json

from aws_support import pack
from models import doubler
from stores import store_server
from support import serve

SAGEMAKER = """
import os

def model_fn(folder):
    return sorted(name for name in os.listdir(folder) if name.endswith(".onnx"))

def transform_fn(model, body, content_type, accept):
    return '{"handled": "%s"}' % model[0], "application/json"
"""
TORCHSERVE = "def handle(data, context):\n    return data and [{'handled': 'model.onnx'}]\n"


def test_the_handler_beside_an_onnx_file_runs(tmp_path):
    graph = {"model.onnx": doubler(tmp_path / "d.onnx").read_bytes()}
    manifest = json.dumps({"model": {"modelName": "m", "handler": "handler.py"}}).encode()
    sagemaker = graph | {"config.json": b"{}", "code/inference.py": SAGEMAKER.encode()}
    mar = graph | {"MAR-INF/MANIFEST.json": manifest, "handler.py": TORCHSERVE.encode()}
    objects = {f"sagemaker/{name}": data for name, data in sagemaker.items()}
    objects |= {f"mar/{name}": data for name, data in mar.items()}
    for name, data in objects.items():
        (path := tmp_path / name.replace("mar/", "wrapped/inner/")).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
    sources = {
        "folder": tmp_path / "sagemaker",
        "prefix": "s3://models/sagemaker",
        "mar-prefix": "s3://models/mar/",
        "mar-wrapped": tmp_path / "wrapped",
        "mar-tgz": pack(tmp_path / "m.tgz", mar),
    }
    with store_server() as store:
        store.objects = objects
        with serve(*(f"{name}={source}" for name, source in sources.items()), env=store.env) as server:
            answers = {name: server.answer(path=f"/predict/{name}", json=[[1, 2]]) for name in sources}
    assert answers == {name: {"handled": "model.onnx"} for name in sources}
