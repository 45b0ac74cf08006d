"""The keys of Konduit's YAML files."""

import contextlib
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from haizen.artifacts.kinds import YAML_SUFFIXES
from haizen.core import strict
from haizen.core.errors import BadInput, SetupError
from haizen.platforms.konduit.common import DEFAULT, PREDICTION_TYPES
from haizen.serialization.yaml_text import parse_yaml

VariableType = Literal["STR", "INT", "FLOAT", "BOOL", "NDARRAY", "LIST", "DICT", "FILE"]
_MODEL_TYPES = ("TENSORFLOW", "KERAS", "MULTI_LAYER_NETWORK", "COMPUTATION_GRAPH", "PMML", "ONNX")
# These keys are ignored, since they configure a JVM or something that haizen does by itself.
_WITHOUT_EFFECT = (
    "extra_start_args", "jar_path", "config_path", "pid_file_path", "sleep", "start_timeout",
    "uploads_directory", "log_timings", "metric_types",
)  # fmt: skip
_EARLIER_NAMES = {"input_data_type": "input_data_format", "output_data_type": "output_data_format"}


class Serving(Struct, frozen=True):
    http_port: Annotated[int, Meta(ge=0, le=65535)] | None = None
    listen_host: str = "localhost"
    input_data_format: Literal["NUMPY", "JSON", "ND4J", "IMAGE", "ARROW"] = "NUMPY"
    output_data_format: Literal["NUMPY", "JSON", "ND4J", "ARROW"] | None = None
    prediction_type: str = "RAW"


class PythonStep(Struct, frozen=True):
    python_code: str | None = None
    python_code_path: str | None = None
    python_inputs: dict[str, VariableType] = {}
    python_outputs: dict[str, VariableType] = {}
    python_path: str = ""
    extra_inputs: Any = None
    return_all_inputs: bool = False
    input_name: str = DEFAULT


class ModelStep(Struct, frozen=True):
    type: str
    model_loading_path: str
    input_names: tuple[str, ...] = ()
    output_names: tuple[str, ...] = ()
    # These are ignored: the model's file declares its types, and haizen tunes batches and threads.
    input_data_types: Any = None
    output_data_types: Any = None
    parallel_inference_config: Any = None
    config_proto_path: Any = None


def is_konduits(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    steps = value["steps"].values() if isinstance(value.get("steps"), dict) else ()
    return (
        "serving" in value
        or "pipeline" in value
        or any(isinstance(s, dict) and "type" in s and not {"source", "script"} & s.keys() for s in steps)
    )


def serving_in(value: dict[str, Any]) -> Serving:
    given = value.get("serving") or {}
    if not isinstance(given, dict):
        raise SetupError("`serving` must hold `key: value` lines")
    kept = {
        _EARLIER_NAMES.get(k, k): v for k, v in given.items() if k not in _WITHOUT_EFFECT and v is not None
    }
    kept |= {k: v.upper() for k, v in kept.items() if str(k).endswith("_format") and isinstance(v, str)}
    serving = strict.convert(kept, Serving)
    if serving.prediction_type.lower() not in PREDICTION_TYPES:
        raise SetupError(
            f"the prediction_type {serving.prediction_type[:40]} is not supported; use RAW, "
            "CLASSIFICATION or REGRESSION, or serve a detector with --task detect"
        )
    return serving


def serving_of(source: str) -> Serving | None:
    """Returns a Konduit file's `serving` section, or None. Any fault is left for loading to report."""
    with contextlib.suppress(OSError, ValueError, BadInput, SetupError):
        path = Path(source).expanduser()
        if path.suffix.lower() in YAML_SUFFIXES and is_konduits(
            value := parse_yaml(path.read_bytes(), path.name)
        ):
            return serving_in(value)
    return None


def step_in(value: Any) -> PythonStep | ModelStep:
    if not isinstance(value, dict) or not isinstance(kind := value.get("type"), str):
        raise SetupError(f"it needs a `type`: PYTHON, {', '.join(_MODEL_TYPES)}")
    keys = {key: each for key, each in value.items() if key != "type" and each is not None}
    if kind == "PYTHON":
        return strict.convert(keys, PythonStep)
    if kind not in _MODEL_TYPES:
        name = "SameDiff" if kind == "SAMEDIFF" else kind[:60]
        raise SetupError(
            f"{name} steps are not supported; Konduit's types are PYTHON, {', '.join(_MODEL_TYPES)}"
        )
    return strict.convert(keys | {"type": kind}, ModelStep)
