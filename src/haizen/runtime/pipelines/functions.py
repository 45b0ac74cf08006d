"""A user's function as a step. It is given other steps' objects, and not a request's bytes."""

import importlib
import inspect
import sys
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

import msgspec
import numpy as np

from haizen.artifacts.snapshots.guard import guard_snapshot
from haizen.core.errors import one_line
from haizen.core.predictor import Parameter
from haizen.modalities.values import Picture, as_array
from haizen.runtime.pipelines import pictures
from haizen.runtime.pipelines.types import TYPES_KEY, Ports, list_of, type_of_a_hint
from haizen.runtime.pipelines.values import Unfit, kind_of
from haizen.runtime.python.hints import Schema, dtype_in, is_a, takes_of, without_wrappers
from haizen.runtime.python.predictor import FunctionPredictor


class StepFunction(FunctionPredictor):
    def __init__(self, file: str, attribute: str, name: str, root: str) -> None:
        """`root` is the pipeline's folder."""
        self._root = root
        super().__init__(file, attribute, name)
        entry, schemas = self._entry, self.description.schemas
        gives = type_of_a_hint(entry.answer)
        takes = {each.name: type_of_a_hint(each.annotation) for each in entry.parameters}
        ports = Ports(takes, tuple(schemas["required"]), list_of(gives) if entry.streams else gives)
        self.description = replace(self.description, schemas={TYPES_KEY: msgspec.to_builtins(ports)})

    def _import(self, path: Path) -> ModuleType:
        guard_snapshot(path)
        if self._root and self._root not in sys.path:
            sys.path.insert(0, self._root)
        dotted = module_name_within(self._root, path)
        return importlib.import_module(dotted) if dotted else super()._import(path)

    def _reader_for(self, name: str, hint: Any, reference: str, components: Schema) -> "ObjectReader":
        return ObjectReader(name, hint)

    def _compact(self, answer: Any) -> Any:
        return answer  # The next step receives the object itself, so images stay unencoded.


def module_name_within(root: str, path: Path) -> str | None:
    """Returns the file's dotted module name if it is part of a package under `root`, and otherwise None."""
    if not root or not path.parent.is_relative_to(root) or path.parent == Path(root):
        return None
    parts = path.relative_to(root).with_suffix("").parts
    is_importable = path.with_name("__init__.py").is_file() and all(map(str.isidentifier, parts))
    return ".".join(parts).removesuffix(".__init__") if is_importable else None


class ObjectReader:
    """Converts a step's input to its type hint. A value that already has that type passes unchanged."""

    holds_images = False  # Lazy decoding is not needed, since a pipeline passes one batch at a time.

    def __init__(self, name: str, hint: Any) -> None:
        self._name, self._hint, self._core = name, hint, without_wrappers(hint)
        self.parameter, self.schema = Parameter(name, takes_of(self._core)), Schema()

    def read(self, raw: Any) -> Any:
        if type(raw) is self._hint:
            return raw
        if self._core is Any:
            return pictures.opened(raw) if isinstance(raw, Picture) else raw
        if self.parameter.takes == "bytes" and pictures.is_a_picture(raw):
            raw = pictures.file_of(raw)
        try:
            try:
                return self._converted(raw)
            except msgspec.ValidationError:
                return self._converted(_without_arrays(raw))
        except (msgspec.ValidationError, TypeError) as error:
            raise Unfit(f"{self._name}: {one_line(error).replace('`$', f'`{self._name}')}") from None

    def _converted(self, value: Any) -> Any:
        if self.parameter.takes in ("image", "array") and value is not None:
            return _of_a_class(self._core, value)
        return msgspec.convert(
            value, self._hint, dec_hook=_of_a_class, from_attributes=True, builtin_types=(bytes, bytearray)
        )


def _of_a_class(hint: Any, value: Any) -> Any:
    takes = takes_of(hint)
    if takes == "image" and pictures.is_a_picture(value):
        return pictures.opened(value)
    if is_a(hint, "torch", "Tensor"):
        torch = sys.modules["torch"]
        if isinstance(value, torch.Tensor):
            return value
        array = _array(value, None)
        if array.dtype == np.float64:
            return torch.from_numpy(array.astype(np.float32))
        return torch.from_numpy(array if array.flags.writeable else array.copy())
    if takes == "array":
        return _array(value, dtype_in(hint))
    if inspect.isclass(hint) and isinstance(value, hint):
        return value
    if is_a(hint, "pydantic", "BaseModel"):
        try:
            return hint.model_validate(_without_arrays(value))
        except ValueError as error:
            raise TypeError(str(error)) from None
    raise TypeError(f"expected {inspect.formatannotation(hint)}; got {kind_of(value)}")


def _array(value: Any, dtype: str | None) -> Any:
    if isinstance(value, Picture) or pictures.is_opened(value):
        array = np.array(pictures.opened(value))
    elif (array := as_array(value)) is None:  # type: ignore[assignment]
        try:
            array = np.array(value)
        except ValueError:
            array = np.array(None)
        if array.dtype.kind not in "biuf":
            raise TypeError(f"expected an array; got {kind_of(value)} that is not all numbers of one shape")
    if dtype is None or array.dtype == dtype:
        return array
    cast = array.astype(dtype)
    if cast.dtype.kind != "f" and not np.array_equal(cast, array):
        raise TypeError(f"expected {dtype}; got {kind_of(array)} whose values would change")
    return cast


def _without_arrays(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_arrays(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_without_arrays(each) for each in value]
    return value if (array := as_array(value)) is None else array.tolist()
