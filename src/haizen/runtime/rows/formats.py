"""Recognise a model of rows by its first bytes. Nothing is unpickled here."""

import importlib.util
import re
from collections.abc import Callable
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from haizen.artifacts.files import ModelFiles
from haizen.core.errors import MissingExtra, SetupError
from haizen.core.registry import Registry
from haizen.runtime.rows.original import Original
from haizen.serialization.text import searchable_text

OPENERS = Registry[Callable[[Path], Original]]("row_formats")


@dataclass(frozen=True)
class Format:
    name: str
    noun: str
    extra: str = ""
    modules: tuple[str, ...] = ()  # The modules that the extra installs.

    def open(self, path: Path) -> Original:
        if not all(map(importlib.util.find_spec, self.modules)):
            raise MissingExtra(self.noun, self.extra)
        return OPENERS[self.name](path)


_SKLEARN = ("sklearn", "joblib", "pandas", "skl2onnx")
PICKLE = Format("pickle", "a pickled model", "sklearn", _SKLEARN)
XGBOOST = Format("xgboost", "an XGBoost model", "xgboost", ("xgboost", *_SKLEARN))
LIGHTGBM = Format("lightgbm", "a LightGBM model", "lightgbm", ("lightgbm", *_SKLEARN))
PMML = Format("pmml", "a PMML model", "pmml", ("pypmml", "jpype"))
PFA = Format("pfa", "a PFA model")
FORMATS = {each.name: each for each in (PICKLE, XGBOOST, LIGHTGBM, PMML, PFA)}

_HEAD_BYTES = 1 << 16
_PICKLE_NAME = re.compile(r".*\.(joblib|pkl|pickle|sav)(\.(gz|z|bz2|xz|lzma|lz4))?", re.IGNORECASE)
_IN_A_FOLDER = re.compile(r"[^/]*\.(pmml|pfa|ubj|bst)|(model\.(json|txt|xml))|xgboost-model", re.IGNORECASE)
_TORCH_SAVE = re.compile(rb"PK|\x80[\x02-\x05](\x95.{8})?\x8a\x0al\xfc\x9cF", re.DOTALL)
_PICKLED_MODEL = re.compile(rb"\x80[\x02-\x05].*?(sklearn|xgboost|lightgbm)\.", re.DOTALL)
_XGBOOST = re.compile(r'\s*\{\s*"learner"\s*:')
_XGBOOST_UBJSON = b"{L\0\0\0\0\0\0\0\x07learner"
_LIGHTGBM = re.compile(r"tree\r?\nversion=")
_PMML = re.compile(r"\s*(<.*?)?<(\w+:)?PMML[\s>]", re.DOTALL)
_VERSIONED = ("scikit-learn", "skl2onnx", "pandas", "xgboost", "xgboost-cpu", "lightgbm", "pypmml")


def format_of(path: Path) -> Format | None:
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
    if not head or head.startswith(b"version https://git-lfs") or _TORCH_SAVE.match(head):
        return None
    text = searchable_text(head)
    if head.startswith(_XGBOOST_UBJSON) or _XGBOOST.match(text):
        return XGBOOST
    if _LIGHTGBM.match(text):
        return LIGHTGBM
    if path.suffix.lower() == ".pmml" or _PMML.match(text):
        return PMML
    if path.suffix.lower() == ".pfa":
        return PFA
    return PICKLE if _PICKLE_NAME.fullmatch(path.name) or _PICKLED_MODEL.match(head) else None


def model_in(files: ModelFiles) -> tuple[Path, Format] | None:
    """Finds the model of rows among the files.

    For a folder, the caller must first rule out every other kind of model.
    """
    names = [
        name
        for name in files.names
        if not files.is_folder or _IN_A_FOLDER.fullmatch(name) or _PICKLE_NAME.fullmatch(name)
    ]
    found = {name: kind for name in names if (kind := format_of(files.path(name)))}
    if len(found) > 1:
        raise SetupError(
            f"{files.source} holds several model files; give one of: {', '.join(list(found)[:8])}"
        )
    return next(((files.path(name), kind) for name, kind in found.items()), None)


def library_versions() -> list[tuple[str, str]]:
    """Returns the installed libraries' versions, since a check is valid only for those it was made with."""
    versions = []
    for name in _VERSIONED:
        try:
            versions.append((name, metadata.version(name)))
        except metadata.PackageNotFoundError:
            continue
    return versions
