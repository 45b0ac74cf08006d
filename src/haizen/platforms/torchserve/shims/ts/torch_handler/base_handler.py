import abc
import importlib
import logging
import time
from pathlib import Path
from typing import Any

import torch

from haizen.core.errors import SetupError

from ..handler_utils.timer import timed
from ..utils.util import list_classes_from_module, load_label_mapping

logger = logging.getLogger(__name__)


class BaseHandler(abc.ABC):  # noqa: B024 (handlers list ABC after it among their bases)
    # These are class attributes because subclasses often skip `__init__`.
    model: Any = None
    mapping: Any = None
    device: Any = None
    map_location: Any = None
    context: Any = None
    manifest: Any = None
    model_pt_path: Any = None
    model_yaml_config: Any = None
    initialized = False
    explain = False
    target = 0

    def __init__(self) -> None:
        self.profiler_args: dict[str, Any] = {}

    def initialize(self, context: Any) -> None:
        properties = context.system_properties
        self.manifest, self.model_yaml_config = context.manifest, getattr(context, "model_yaml_config", None)
        has_a_gpu = properties.get("gpu_id") is not None and torch.cuda.is_available()
        self.map_location = "cuda" if has_a_gpu else "cpu"
        self.device = torch.device(f"cuda:{properties['gpu_id']}" if has_a_gpu else "cpu")

        folder, files = Path(properties["model_dir"]), self.manifest["model"]
        if files.get("serializedFile"):
            self.model_pt_path = str(folder / files["serializedFile"])
        self.model = self._load_by_kind(folder, files.get("modelFile"), self.model_pt_path)
        options = _compile_options((self.model_yaml_config or {}).get("pt2"))
        if options is not None and isinstance(self.model, torch.nn.Module):
            self.model = torch.compile(self.model, **options)
        self.mapping = load_label_mapping(folder / "index_to_name.json")
        self.initialized = True

    def _load_by_kind(self, folder: Path, model_file: str | None, weights: str | None) -> Any:
        if weights and not Path(weights).exists():
            raise SetupError(f"its serializedFile, {Path(weights).name}, is not in the archive")
        if model_file:
            model = self._load_pickled_model(str(folder), model_file, weights)
            model.to(self.device)
        elif not weights:
            raise SetupError("it has no serializedFile and no modelFile, so BaseHandler has nothing to load")
        elif weights.endswith(".onnx"):
            return _onnx_session(weights, self.device)
        elif weights.endswith(".so"):
            return importlib.import_module("torch._export").aot_load(weights, str(self.device))
        else:
            model = self._load_torchscript_model(weights)
        model.eval()
        return model

    def _load_torchscript_model(self, model_pt_path: str) -> Any:
        try:
            return torch.jit.load(model_pt_path, map_location=self.device)
        except RuntimeError as error:
            raise SetupError(
                f"{Path(model_pt_path).name} is not TorchScript; a state dict needs --model-file: {error}"
            ) from error

    def _load_pickled_model(self, model_dir: str, model_file: str, model_pt_path: str | None) -> Any:
        if not Path(model_dir, model_file).is_file():
            raise SetupError(f"its modelFile, {model_file}, is not in the archive")
        classes = list_classes_from_module(importlib.import_module(Path(model_file).stem))
        if len(classes) != 1:
            names = ", ".join(each.__name__ for each in classes) or "none"
            raise SetupError(f"its modelFile, {model_file}, must define one class; it defines {names}")
        model = classes[0]()
        if model_pt_path:
            model.load_state_dict(torch.load(model_pt_path, map_location=self.device))
        return model

    @timed
    def preprocess(self, data: Any) -> Any:
        return torch.as_tensor(data, device=self.device)

    @timed
    def inference(self, data: Any, *args: Any, **kwargs: Any) -> Any:
        if type(self.model).__module__.startswith("onnxruntime"):
            outputs = self.model.run(None, {self.model.get_inputs()[0].name: data.cpu().numpy()})
            return torch.from_numpy(outputs[0]) if len(outputs) == 1 else list(map(torch.from_numpy, outputs))
        with torch.inference_mode():
            return self.model(data.to(self.device), *args, **kwargs)

    @timed
    def postprocess(self, data: Any) -> Any:
        return data.tolist()

    def handle(self, data: Any, context: Any) -> Any:
        started = time.perf_counter()
        self.context = context
        if self._is_describe():
            output = [self.describe_handle()]
        elif self._is_explain():
            output = self.explain_handle(self.preprocess(data), data)
        else:
            output = self.postprocess(self.inference(self.preprocess(data)))
        context.metrics.add_time("HandlerTime", round((time.perf_counter() - started) * 1000, 2))
        return output

    def explain_handle(self, data_preprocess: Any, raw_data: Any) -> Any:
        row = raw_data[0].get("data") or raw_data[0].get("body") if isinstance(raw_data[0], dict) else None
        given = row if isinstance(row, dict) else {}
        return self.get_insights(data_preprocess, given.get("data"), given.get("target") or 0)

    def get_insights(self, tensor_data: Any, raw_input: Any, target: Any = 0) -> Any:
        raise NotImplementedError(f"{type(self).__name__} has no get_insights, so it cannot explain")

    def describe_handle(self) -> Any:
        return None

    def _is_explain(self) -> bool:
        self.explain = self._is_asked_to("explain")
        return self.explain

    def _is_describe(self) -> bool:
        return self._is_asked_to("describe")

    def _is_asked_to(self, header: str) -> bool:
        return bool(self.context) and self.context.get_request_header(0, header) == "True"


def _compile_options(pt2: Any) -> dict[str, Any] | None:
    """`pt2` is {"compile": {"enable": true, ...}}, or in older archives a backend or bare options."""
    if isinstance(pt2, str):
        return {"backend": pt2}
    if not isinstance(pt2, dict) or not pt2.keys() - {"export"}:
        return None
    if "compile" not in pt2:
        return {key: value for key, value in pt2.items() if key != "export"}
    options = dict(pt2["compile"] or {})
    return options if options.pop("enable", False) else None


def _onnx_session(path: str, device: Any) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    on_the_gpu = [("CUDAExecutionProvider", {"device_id": device.index})] if device.type == "cuda" else []
    return onnxruntime.InferenceSession(path, options, providers=[*on_the_gpu, "CPUExecutionProvider"])
