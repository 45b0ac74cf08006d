"""The SDK's configuration classes. A step's `keys` returns what it would be in a YAML file."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NoReturn

from haizen.artifacts.kinds import is_a_path

__all__ = [
    "ArrayConcatenationStep", "ImageLoadingStep", "InferenceConfiguration", "JsonExpanderTransformStep",
    "ModelConfig", "ModelConfigType", "ModelStep", "ParallelInferenceConfig", "PmmlConfig", "PythonConfig",
    "PythonStep", "SavedModelConfig", "ServingConfig", "TensorDataTypesConfig", "TensorFlowConfig",
    "TransformProcessStep",
]  # fmt: skip


def _absolute(path: str | None) -> str | None:
    return path and (str(Path(path).expanduser().absolute()) if is_a_path(str(path)) else path)


@dataclass
class ServingConfig:
    http_port: int | None = None
    listen_host: str = "localhost"
    input_data_format: str = "NUMPY"
    output_data_format: str | None = None
    prediction_type: str | None = None
    uploads_directory: str | None = None
    log_timings: bool = False
    metric_types: list[str] | None = None


@dataclass(kw_only=True)
class PythonConfig:
    python_code: str | None = None
    python_code_path: str | None = None
    python_inputs: dict[str, str] | None = None
    python_outputs: dict[str, str] | None = None
    python_path: str | None = None
    extra_inputs: dict[str, str] | None = None
    return_all_inputs: bool | None = None


@dataclass(kw_only=True)
class PythonStep:
    python_configs: dict[str, PythonConfig] = field(default_factory=dict)
    # These are ignored, since they follow from the configs.
    input_names: Any = None
    output_names: Any = None
    input_schemas: Any = None
    output_schemas: Any = None
    input_column_names: Any = None
    output_column_names: Any = None

    def step(self, python_config: PythonConfig, input_name: str = "default") -> "PythonStep":
        self.python_configs[input_name] = python_config
        return self

    def keys(self) -> dict[str, Any]:
        if len(self.python_configs) != 1:
            raise ValueError(f"haizen runs a PythonStep of one config; this has {len(self.python_configs)}")
        ((name, config),) = self.python_configs.items()
        return {
            "type": "PYTHON",
            "input_name": name,
            **asdict(config),
            "python_code_path": _absolute(config.python_code_path),
        }


@dataclass
class ModelConfigType:
    model_type: str | None = None
    model_loading_path: str | None = None


@dataclass
class TensorDataTypesConfig:
    input_data_types: dict[str, str] | None = None
    output_data_types: dict[str, str] | None = None


@dataclass
class SavedModelConfig:
    saved_model_path: str | None = None
    model_tag: str | None = None
    signature_key: str | None = None
    saved_model_input_order: list[str] | None = None
    save_model_output_order: list[str] | None = None


@dataclass
class ModelConfig:
    tensor_data_types_config: TensorDataTypesConfig | None = None
    model_config_type: ModelConfigType | None = None


@dataclass
class PmmlConfig(ModelConfig):
    evaluator_factory_name: str | None = None


@dataclass
class TensorFlowConfig(ModelConfig):
    config_proto_path: str | None = None
    saved_model_config: SavedModelConfig | None = None


@dataclass
class ParallelInferenceConfig:
    queue_limit: int | None = None
    batch_limit: int | None = None
    workers: int | None = None
    max_train_epochs: int | None = None
    inference_mode: str | None = None
    vertx_config_json: str | None = None


@dataclass(kw_only=True)
class ModelStep:
    model_config: ModelConfig
    input_names: list[str] | None = None
    output_names: list[str] | None = None
    parallel_inference_config: ParallelInferenceConfig | None = None

    def keys(self) -> dict[str, Any]:
        model = self.model_config.model_config_type or ModelConfigType()
        saved = getattr(self.model_config, "saved_model_config", None) or SavedModelConfig()
        if saved.signature_key not in (None, "serving_default"):
            raise ValueError(f"a ModelStep runs the default signature, and not {saved.signature_key!r}")
        return {
            "type": model.model_type,
            "model_loading_path": _absolute(saved.saved_model_path or model.model_loading_path),
            "input_names": self.input_names,
            "output_names": self.output_names,
        }


@dataclass(kw_only=True)
class InferenceConfiguration:
    serving_config: ServingConfig | None = None
    steps: Any = None


class _NeedsDataVec:
    def __new__(cls, *arguments: Any, **keys: Any) -> NoReturn:
        raise NotImplementedError(
            f"haizen has no {cls.__name__}, which ran in the JVM; write it as a PythonStep"
        )


class TransformProcessStep(_NeedsDataVec): ...


class ImageLoadingStep(_NeedsDataVec): ...


class ArrayConcatenationStep(_NeedsDataVec): ...


class JsonExpanderTransformStep(_NeedsDataVec): ...
