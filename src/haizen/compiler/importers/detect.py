"""Recognise a model's format from its contents, and choose its importer."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from haizen.artifacts.files import ModelFiles
from haizen.artifacts.kinds import is_a_path, is_bundle, refusal_of_a_vendors_file
from haizen.compiler.importers import tensorflow_formats as tensorflow
from haizen.compiler.importers.base import Imported, Recipe, require_torch
from haizen.compiler.importers.checkpoints import formats as checkpoints
from haizen.compiler.importers.dl4j import formats as dl4j
from haizen.compiler.importers.refusals import refusal_of_gguf, refusal_of_several_models
from haizen.compiler.importers.selection import Selection, graphs_in, select
from haizen.core.errors import SetupError
from haizen.core.registry import Registry
from haizen.runtime.rows import formats as tabular
from haizen.serialization.zips import names_in
from haizen.tasks.config_files import is_installed

IMPORTERS = Registry[Callable[..., Imported]]("importers")

_MODEL_SUFFIXES = (".haizen", ".onnx", ".pt", ".pt2", ".safetensors", ".bin")
MXNET_SYMBOL = "-symbol.json"
_FORMATS = (
    "ONNX, TorchScript, torch.export, torch.save, a SavedModel, a frozen graph, Keras, TFLite, a DL4J zip, "
    "scikit-learn, XGBoost, LightGBM, PMML, PFA, a .haizen bundle, or a timm, transformers or MXNet folder"
)


def bundle_in(files: ModelFiles) -> Path | None:
    """Returns the bundle among the files, if there is one.

    In a folder it must be the only model, because a bundle beside its source may be stale.
    """
    names = [name for name in files.names if name.endswith(_MODEL_SUFFIXES) or not files.is_folder]
    if files.spec.architecture or len(names) != 1 or (files.is_folder and not names[0].endswith(".haizen")):
        return None
    path = files.path(names[0])
    return path if path.suffix == ".haizen" or is_bundle(path) else None


def rows_model_in(files: ModelFiles) -> tuple[Path, tabular.Format] | None:
    """Returns the model of rows among the files.

    Beside a neural network, a pickle is taken for other data.
    """
    others = (
        *_MODEL_SUFFIXES,
        *tensorflow.FILE_SUFFIXES,
        *tensorflow.GRAPH_FILES,
        ".zip",
        ".params",
        ".pth",
        ".ckpt",
    )
    has_a_network = files.is_folder and any(name.endswith(others) for name in files.names)
    return None if has_a_network or files.spec.architecture else tabular.model_in(files)


def find_recipe(files: ModelFiles) -> Recipe:
    if files.spec.architecture:
        named, path = checkpoints.read_architecture(files.spec.architecture), checkpoints.weights_in(files)
        require_torch(f"{files.source}, a PyTorch state_dict,", named.library)
        recipe = _recipe("state-dict", [path], path, files.source, named, files.spec.task)
        return replace(recipe, depends_on=checkpoints.library_versions())
    return _folder_recipe(files) if files.is_folder else _file_recipe(files, files.names[0])


def _recipe(importer: str, paths: Sequence[Path], *arguments: object) -> Recipe:
    return Recipe(paths, lambda shapes: IMPORTERS[importer](*arguments, shapes))


def _file_recipe(files: ModelFiles, name: str) -> Recipe:
    path = files.path(name)
    with path.open("rb") as file:
        start = file.read(64)
    members = {member.partition("/")[2] or member for member in names_in(path) or ()}
    if dl4j.is_dl4j(members):
        return _recipe("dl4j", [path], path, files.source)
    if dl4j.is_samediff(path, members):
        raise dl4j.refusal_of_samediff(files.source)
    if "constants.pkl" in members:
        require_torch(f"{files.source}, a TorchScript model,")
        return _recipe("torchscript", [path], path, files.source)
    if members & {"archive_format", "serialized_exported_program.json"}:
        require_torch(f"{files.source}, a torch.export program,")
        return _recipe("torch-export", [path], path, files.source)
    if recipe := tensorflow.file_recipe(files, name, start, members):
        return recipe
    if not start:
        raise SetupError(f"{files.source} is empty")
    if start.startswith(b"version https://git-lfs"):
        raise SetupError(f"{files.source} is a Git LFS pointer, not the model; run git lfs pull")
    if "data.pkl" in members or start.startswith(b"\x80\x02"):
        return _whole_model_recipe(files, path)
    if start.startswith(b"\x7fELF"):
        raise _refusal_of_machine_code(files, name)
    if name.endswith((MXNET_SYMBOL, ".params")):
        raise SetupError(
            f"{files.source} is half of an MXNet model; give the folder or archive with both files"
        )
    if start.startswith(b"GGUF"):
        raise refusal_of_gguf(files, name)
    if path.suffix == ".rbln":
        raise refusal_of_a_vendors_file(path)
    if path.suffix == ".safetensors" or checkpoints.is_safetensors(path):
        raise SetupError(
            f"{files.source} holds only weights; give the folder that also has config.json, or "
            f"{checkpoints.NAME_IT}"
        )
    if start.startswith(b"PK") and not members:
        raise SetupError(f"{files.source} is a truncated or corrupt zip archive")
    if path.suffix != ".onnx" and not start.startswith(b"\x08"):
        raise SetupError(f"{files.source} is corrupt or in an unknown format; expected {_FORMATS}")
    return _onnx_recipe(files, name, settings=[])


def _selected_recipe(files: ModelFiles, selection: Selection) -> Recipe:
    importer = selection.importer
    if importer == "onnx":
        return _onnx_recipe(files, selection.model[0], selection.settings)
    selection.require_its_extra(files.source)
    recipe = _recipe(importer, [files.path(name) for name in selection.settings + selection.model], files)
    # If transformers is installed it builds an encoder's tokenizer, so its presence is part of the cache key.
    return replace(
        recipe, depends_on=("transformers",) * (importer == "encoder" and is_installed("transformers"))
    )


def _whole_model_recipe(files: ModelFiles, path: Path) -> Recipe:
    if not checkpoints.holds_a_module(path):
        raise SetupError(
            f"{files.source} is a pickle, such as torch.save writes, and holds no graph, only weights; "
            f"{checkpoints.NAME_IT}, or save the whole model"
        )
    require_torch(f"{files.source}, a model from torch.save,")
    paths, code = [path, *checkpoints.code_of(files, path)], checkpoints.code_folder(files, path)
    recipe = _recipe("whole-model", paths, path, files.source, code)
    return replace(recipe, depends_on=checkpoints.library_versions())


def _folder_recipe(files: ModelFiles) -> Recipe:
    if selection := select(files):
        return _selected_recipe(files, selection)
    models = graphs_in(files) or [name for name in files.names if name.endswith((".pt", ".pt2"))]
    models = models or [name for name in tensorflow.GRAPH_FILES if name in files.names][:1]
    models = models or [name for name in files.names if Path(name).name in tensorflow.GRAPH_FILES]
    models = models or [name for name in files.names if name.endswith(tensorflow.FILE_SUFFIXES)]
    if len(models) == 1:
        return _file_recipe(files, models[0])
    models = models or [name for name in files.names if name.endswith(".haizen")]
    if not models and (recipe := _recipe_for_neos_files(files)):
        return recipe
    if not models and len(models := _dl4j_files(files)) == 1:
        return _file_recipe(files, models[0])
    if models:
        raise refusal_of_several_models(files, models)
    # Remote weights are not downloaded only to find that they need --architecture.
    saved = [name for name in files.names if name.endswith(".pth")]
    if not saved and is_a_path(files.source):
        saved = [name for name in files.names if name.endswith(checkpoints.SUFFIXES)]
    if len(saved) == 1:
        return _file_recipe(files, saved[0])
    raise SetupError(f"{files.source} holds no model; expected {_FORMATS}")


def _dl4j_files(files: ModelFiles) -> list[str]:
    """Returns the DL4J files in a folder.

    SameDiff files are included, so that they get a specific refusal.
    """
    found = []
    for name in files.names:
        if Path(name).suffix in dl4j.SUFFIXES:
            members = names_in(path := files.path(name)) or []
            found += [name] * (dl4j.is_dl4j(members) or dl4j.is_samediff(path, members))
    return found


def _recipe_for_neos_files(files: ModelFiles) -> Recipe | None:
    def ending(*suffixes: str) -> list[str]:
        return [name for name in files.names if name.endswith(suffixes)]

    if libraries := sorted(ending(".so"), key=lambda name: name.endswith("libdlr.so")):
        raise _refusal_of_machine_code(files, libraries[0])
    symbols, weights = ending(MXNET_SYMBOL), ending(".params")
    if len(symbols) == len(weights) == 1:
        paths = [files.path(name) for name in symbols + weights]
        return _recipe("mxnet", paths, files, symbols[0], weights[0])
    if symbols or weights:
        found = ", ".join((symbols + weights)[:8])
        raise SetupError(
            f"{files.source} must hold one NAME{MXNET_SYMBOL} and one .params file; it has {found}"
        )
    return None


def _refusal_of_machine_code(files: ModelFiles, name: str) -> SetupError:
    return SetupError(
        f"{files.source} is compiled already, as SageMaker Neo's output is: {name} is machine code for one "
        "device. haizen needs the original model, which was the input of that compilation"
    )


def _onnx_recipe(files: ModelFiles, name: str, settings: list[str]) -> Recipe:
    from haizen.compiler.importers.onnx_file import external_files

    paths = [files.path(each) for each in (name, *settings)] + external_files(files, name)
    # If transformers is installed it builds the tokenizer, so its presence is part of the cache key.
    library = ("transformers",) * (bool(settings) and is_installed("transformers"))
    return replace(_recipe("onnx", paths, files, name), depends_on=library)
