"""The soak's models. Each version multiplies by its own number, so an answer shows who gave it."""

import json
import zipfile
from pathlib import Path

import onnx

PIECES = 5
_GRAPH = """<ir_version: 8, opset_import: ["" : 17]> times (float[N, 2] x) => (float[N, 2] y) {{
    factor = Constant<value = float {{{version}}}>()
    y = Mul(x, factor)
}}"""
_FUNCTIONS = """
import time
import numpy as np
from numpy.typing import NDArray
from haizen import BadInput

def _checked(x):
    if x.shape[-1:] != (2,):
        raise BadInput("a row has two numbers")
    return x

def times(x: NDArray[np.float32]) -> NDArray[np.float32]:
    time.sleep(0.002)
    return _checked(x) * {version}

def negate(x: NDArray[np.float32]) -> NDArray[np.float32]:
    return -x

def stream(x: NDArray[np.float32]):
    for piece in range({pieces}):
        yield [piece, *(_checked(x) * {version}).tolist()]
        time.sleep(0.002)
"""
_PIPELINE = """
inputs: {x: array}
steps:
  there: {source: "model.py:negate"}
  times: {source: "model.py:times", separate: true}
  back: {source: "model.py:negate"}
"""
_HANDLER = """
def handle(data, context):
    return data and [[number * {version} for number in each["body"]] for each in data]
"""


def _graph(folder: Path, version: int) -> str:
    onnx.save(onnx.parser.parse_model(_GRAPH.format(version=version)), folder / "model.onnx")
    return "model.onnx"


def _python(source: str):
    def write(folder: Path, version: int) -> str:
        (folder / "model.py").write_text(_FUNCTIONS.format(version=version, pieces=PIECES))
        (folder / "steps.yaml").write_text(_PIPELINE)
        return source

    return write


def _handler(folder: Path, version: int) -> str:
    model = {"modelName": "handler", "modelVersion": "1.0", "handler": "handler.py"}
    with zipfile.ZipFile(folder / "handler.mar", "w") as archive:
        archive.writestr("MAR-INF/MANIFEST.json", json.dumps({"runtime": "python", "model": model}))
        archive.writestr("handler.py", _HANDLER.format(version=version))
    return "handler.mar"


WRITERS = {
    "graph": _graph,
    "function": _python("model.py:times"),
    "stream": _python("model.py:stream"),
    "pipeline": _python("steps.yaml"),
    "handler": _handler,
}


def write(root: Path, name: str, version: int) -> str:
    """Returns its source."""
    (folder := root / f"{name}-{version}").mkdir(parents=True)
    return f"{folder}/{WRITERS[name](folder, version)}"
