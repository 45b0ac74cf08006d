import inspect
import os
from pathlib import Path
from types import ModuleType
from typing import Any

from haizen.core.errors import BadInput, SetupError
from haizen.platforms.torchserve.archive import read_yaml
from haizen.platforms.torchserve.worker.failures import PredictionException
from haizen.serialization.text import parse_json

__all__ = [
    "PredictionException", "get_yaml_config", "list_classes_from_module", "load_label_mapping",
    "map_class_to_label",
]  # fmt: skip


def list_classes_from_module(module: ModuleType, parent_class: type | None = None) -> list[type]:
    """Returns the classes that a module defines, without those that it imports."""
    return [
        each
        for _, each in inspect.getmembers(module, inspect.isclass)
        if each.__module__ == module.__name__ and issubclass(each, parent_class or object)
    ]


def get_yaml_config(yaml_file_path: str | os.PathLike[str]) -> dict[Any, Any]:
    return read_yaml(Path(yaml_file_path), str(yaml_file_path))


def load_label_mapping(mapping_file_path: str | os.PathLike[str]) -> dict[str, Any] | None:
    path = Path(mapping_file_path)
    if not path.is_file():
        return None
    try:
        mapping = parse_json(path.read_bytes())
    except BadInput as error:
        raise SetupError(f"{path.name} is {error}") from None
    if isinstance(mapping, dict) and isinstance(mapping.get("object_type_names"), list):
        mapping = mapping["object_type_names"]  # Detection models use this form.
    if isinstance(mapping, list):
        mapping = {str(index): name for index, name in enumerate(mapping)}
    if not isinstance(mapping, dict):
        raise SetupError(f'{path.name} must be like {{"0": "cat", "1": "dog"}}')
    return {key: value[-1] if isinstance(value, list) else value for key, value in mapping.items()}


def map_class_to_label(
    probs: list[list[Any]], mapping: dict[str, Any] | None = None, lbl_classes: Any = None
) -> list[dict[Any, Any]]:
    """One {label: probability} for each row."""
    classes = [range(len(row)) for row in probs] if lbl_classes is None else lbl_classes
    return [
        {
            str(index) if mapping is None else mapping[str(index)]: probability
            for index, probability in zip(indices, row, strict=False)
        }
        for indices, row in zip(classes, probs, strict=False)
    ]
