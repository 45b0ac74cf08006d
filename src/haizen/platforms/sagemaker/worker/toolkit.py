"""The predictor that serves a PyTorch or scikit-learn archive, through model_fn and its other hooks."""

import inspect
import json
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import msgspec

from haizen.core.errors import BadInput, MissingExtra, SetupError, one_line
from haizen.core.messages import Reply, Request
from haizen.core.predictor import Call, Description, Signature
from haizen.host import cpu
from haizen.platforms.sagemaker.messages import PARAMETERS_KEY, Archive
from haizen.platforms.sagemaker.worker import media
from haizen.platforms.sagemaker.worker.script import (
    as_the_handlers_failure,
    headers_of,
    import_script,
    reply_from,
)
from haizen.platforms.torchserve.worker.rows import RequestHeaders
from haizen.platforms.whole_requests import answer_in_turn
from haizen.runtime.python.importing import blaming
from haizen.serialization.bodies import charset_of
from haizen.serialization.text import decode_text

_STEPS = ("input_fn", "predict_fn", "output_fn")
_MISFITS = ("shape", "size", "dimension", "type", "channels", "index")


class _RequestProcessor:
    def __init__(self, headers: dict[str, str]) -> None:
        self._headers = RequestHeaders(headers)

    def get_request_properties(self) -> RequestHeaders:
        return self._headers

    def get_request_property(self, key: str) -> Any:
        return self._headers.get(key)


class Context:
    """The context that is passed to a hook which takes one extra parameter."""

    def __init__(self, name: str, folder: str) -> None:
        self.model_name = name
        self.system_properties = {"model_dir": folder, "gpu_id": None, "batch_size": 1}
        self.request_processor: list[_RequestProcessor] = []
        self.response_headers: dict[str, str] = {}

    def get_request_header(self, index: int, key: str) -> Any:
        return self.request_processor[index].get_request_property(key)

    def get_all_request_header(self, index: int) -> RequestHeaders:
        return self.request_processor[index].get_request_properties()

    def set_response_header(self, index: int, key: str, value: str) -> None:
        if not all(text.isascii() and text.isprintable() for text in (key, value)):
            raise ValueError(f"no header can hold {key!r}: {value!r}")
        self.response_headers[key.lower()] = value


class ToolkitPredictor:
    def __init__(self, archive: dict[str, Any], name: str, workers: int) -> None:
        unpacked = msgspec.convert(archive, Archive)
        self._context = Context(name, unpacked.folder)
        with blaming(unpacked.origin):
            self._load(import_script(unpacked), unpacked.folder)
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(min(torch.get_num_threads(), max(1, cpu.cores() // workers)))

    def _load(self, script: ModuleType, folder: str) -> None:
        def hook(name: str, count: int, default: Callable[..., Any] | None = None) -> Any:
            function = getattr(script, name, None)
            if function and _wants_the_context(function, count):
                return lambda *arguments: function(*arguments, self._context)
            return function or default

        if hasattr(script, "transform_fn") and (mixed := [name for name in _STEPS if hasattr(script, name)]):
            raise SetupError(
                f"transform_fn takes the place of {' and '.join(mixed)}; define one or the other"
            )
        hook("pre_model_fn", 1, lambda folder: None)(folder)
        self._model = hook("model_fn", 1, _load_torchscript)(folder)
        hook("model_warmup_fn", 2, lambda folder, model: None)(folder, self._model)
        self._is_torch = "torch" in sys.modules and (
            isinstance(self._model, sys.modules["torch"].nn.Module) or not hasattr(self._model, "predict")
        )
        self._reads_bodies = not hasattr(script, "input_fn")
        self._input = hook("input_fn", 2, self._default_input)
        self._predict = hook("predict_fn", 2, self._default_predict)
        self._output = hook(
            "output_fn", 2, lambda answer, accept: (media.encode(answer, accept), media.accepted(accept))
        )
        self._transform = hook("transform_fn", 4, self._in_three_steps)
        parameters = hook("execution_parameters_fn", 0, lambda: None)()
        parameters = parameters.get_data() if hasattr(parameters, "get_data") else parameters
        self.description = Description(
            (Signature("handler", "request", "reply"),),
            build="sagemaker handler",
            schemas={
                PARAMETERS_KEY: json.loads(parameters) if isinstance(parameters, str | bytes) else parameters
            }
            if parameters
            else {},
        )

    def predict(self, calls: Sequence[Call], alone: bool) -> list[list[Any] | Exception]:
        return answer_in_turn(calls, self._answer)

    def _answer(self, call: Call, request: Request) -> Reply:
        headers, context = headers_of(request), self._context
        context.request_processor, context.response_headers = [_RequestProcessor(headers)], {}
        accept, kind = headers.get("accept", ""), headers.get("content-type") or media.JSON
        if accept.strip() in ("", "*/*"):
            accept = os.environ.get(media.DEFAULT_ACCEPT) or media.JSON
        body: str | bytes = request.body
        if "content-type" not in headers and not request.body.lstrip().startswith((b"[", b"{")):
            kind = ""
        if media.media_type(kind) in (media.JSON, media.CSV):
            # Hooks compare the type with ==, and a charset means nothing once the body is text.
            body, kind = (
                decode_text(request.body, charset_of(kind.lower().encode("latin-1"))),
                media.media_type(kind),
            )
        with as_the_handlers_failure():
            reply = reply_from(self._transform(self._model, body, kind, accept), accept, call)
        added = {
            k: v
            for k, v in context.response_headers.items()
            if k not in ("content-length", "transfer-encoding")
        }
        return reply._replace(headers=[(key.encode(), value.encode()) for key, value in added.items()])

    def _in_three_steps(self, model: Any, body: str | bytes, kind: str, accept: str) -> Any:
        return self._output(self._predict(self._input(body, kind), model), accept)

    def _default_input(self, body: str | bytes, kind: str) -> Any:
        data = media.decode(body, kind, "float32")
        if not self._is_torch:
            return data
        dense = data.toarray() if hasattr(data, "toarray") else data
        if dense.dtype.kind not in "biuf":
            raise BadInput(f"a tensor holds numbers; got {dense.dtype}")
        return sys.modules["torch"].from_numpy(dense.astype(dense.dtype.newbyteorder("="), copy=False))

    def _default_predict(self, data: Any, model: Any) -> Any:
        try:
            if not self._is_torch:
                return model.predict(data)
            with sys.modules["torch"].no_grad():
                weight = next(model.eval().parameters(), None)
                is_movable = weight is not None and hasattr(data, "to")
                return model(data.to(weight.device) if is_movable else data)  # type: ignore[union-attr]
        except (ValueError, RuntimeError) as error:
            # The user's hooks have not touched the input, so an error about shape or type is the client's.
            cause = one_line(Exception(str(error).strip().splitlines()[-1] if self._is_torch else error))
            if self._reads_bodies and (isinstance(error, ValueError) or any(w in cause for w in _MISFITS)):
                raise BadInput(
                    f"the model refused {data.dtype} of shape {list(data.shape)}: {cause}"
                ) from None
            raise


def _wants_the_context(function: Callable[..., Any], count: int) -> bool:
    """Whether a hook's extra parameter is for the context. One with a default other than None is not."""
    extra = list(inspect.signature(function).parameters.values())[count:]
    return (
        len(extra) == 1
        and extra[0].kind is not extra[0].VAR_KEYWORD
        and extra[0].default in (extra[0].empty, None)
    )


def _load_torchscript(folder: str) -> Any:
    files = sorted(
        path for path in Path(folder).iterdir() if path.suffix in (".pt", ".pth") and path.name[0] != "."
    )
    files = [path for path in files if path.name == "model.pt"] or files
    if len(files) != 1:
        raise SetupError(
            "without a model_fn in code/inference.py, the archive must hold model.pt or just one .pt or .pth "
            f"file; it has {', '.join(path.name for path in files) or 'none'}"
        )
    try:
        import torch
    except ModuleNotFoundError:
        raise MissingExtra("A PyTorch archive", "torch") from None
    try:
        return torch.jit.load(files[0], map_location="cuda" if torch.cuda.is_available() else "cpu")
    except RuntimeError as error:
        raise SetupError(
            f"{files[0].name} is not TorchScript, so code/inference.py must define model_fn: "
            f"{one_line(error, 120)}"
        ) from None
