"""Choose a folder's importer and the files that it reads, from names and config files alone."""

import contextlib
import re
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from haizen.artifacts.files import ModelFiles
from haizen.artifacts.locate import url_file
from haizen.artifacts.preview import NotFetched, preview
from haizen.artifacts.remote import buckets
from haizen.compiler.importers import resnet_family
from haizen.compiler.importers.base import has_torch, require_torch
from haizen.compiler.importers.encoders.architecture import why_not_built
from haizen.compiler.importers.refusals import check_graphs, check_weights, refuse_another_librarys_format
from haizen.core.model_spec import ModelSpec
from haizen.tasks.config_files import is_timms, read_config

# These are in the order in which transformers looks for them, and it reads only the first that it finds.
_WEIGHTS = (
    re.compile(r"model\.safetensors"),
    re.compile(r"model(-\d+-of-\d+\.safetensors|\.safetensors\.index\.json)"),
    re.compile(r"pytorch_model\.bin"),
    re.compile(r"pytorch_model(-\d+-of-\d+\.bin|\.bin\.index\.json)"),
)
_SETTINGS = re.compile(
    r"([^/]+/)?config\.json|(modules|tokenizer|vocab|added_tokens|special_tokens_map)\.json"
    r"|[\w-]+_config\.json|config_sentence_transformers\.json"
    r"|(vocab|merges)\.txt|[\w.]+\.model"
)
_USUAL_GRAPHS = ["model.onnx", "onnx/model.onnx"]


@dataclass(frozen=True)
class Selection:
    importer: str
    settings: list[str]
    model: list[str]  # A library's weights, or one ONNX graph.
    why_torch: str = ""  # Why the importer needs the torch extra, if it does.

    def require_its_extra(self, source: str) -> None:
        if why := self.why_torch:
            needy = f"{source}, a {self.importer} model that only PyTorch can export ({why}),"
            require_torch(needy, self.importer)


def select(files: ModelFiles) -> Selection | None:
    """Returns None unless the folder holds a library's model or one ONNX graph. It fetches no weights.

    Raises a SetupError if the config files show that the model cannot be served. Every compile, deploy and
    `haizen inspect` gets that decision here.
    """
    refuse_another_librarys_format(files)
    config, graphs = read_config(files, "config.json"), graphs_in(files)
    settings = _matching(files.names, _SETTINGS)
    weights = next(filter(None, (_matching(files.names, each) for each in _WEIGHTS)), []) if config else []
    if graphs and not weights:
        check_graphs(files, len(graphs))
    if weights and check_weights(files, has_one_graph=len(graphs) == 1):
        if weights == ["model.safetensors"] and resnet_family.is_member(config):
            return Selection("resnet", settings, weights)
        library = "timm" if is_timms(config) else "transformers"
        obstacle = "it is outside the ResNet family" if library == "timm" else why_not_built(config)
        if not obstacle and ".safetensors" not in weights[0]:
            obstacle = "its weights are a pickle and not safetensors"
        if not obstacle:
            return Selection("encoder", settings, weights)
        if has_torch(library) or len(graphs) != 1:
            return Selection(library, settings, weights, obstacle)
    return Selection("onnx", settings, graphs) if len(graphs) == 1 else None


def check_before_fetching(spec: ModelSpec) -> None:
    """Applies `select` to a source that is downloaded whole, as a bucket's folder or a URL's file is."""
    source = spec.source
    if source.startswith(("https://", "http://")):
        refuse_another_librarys_format(url_file(source, refresh=False))
    elif source.startswith(buckets.SCHEMES) and not spec.architecture and not buckets.cached_copies(source):
        with tempfile.TemporaryDirectory() as scratch, contextlib.suppress(NotFetched):
            files = replace(preview(source, False, Path(scratch)), spec=spec)
            if not files.is_folder:
                refuse_another_librarys_format(files)
            elif selection := select(files):
                selection.require_its_extra(source)


def graphs_in(files: ModelFiles) -> list[str]:
    """Returns the ONNX file with the usual name, or else all of them."""
    usual = [name for name in _USUAL_GRAPHS if name in files.names][:1]
    return usual or [name for name in files.names if name.endswith(".onnx")]


def _matching(names: Sequence[str], pattern: re.Pattern[str]) -> list[str]:
    return [name for name in names if pattern.fullmatch(name)]
