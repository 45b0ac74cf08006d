"""Recognise the files of torch.save, and read --architecture. Nothing here imports PyTorch or unpickles."""

import itertools
import re
import sys
import zipfile
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from haizen.artifacts.changes import files_under
from haizen.artifacts.files import ModelFiles
from haizen.artifacts.kinds import is_a_path
from haizen.artifacts.torch_saved import code_in, is_pickled
from haizen.core.errors import SetupError, one_line
from haizen.serialization.zips import names_in

SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".safetensors", ".pth.tar")
NAME_IT = "name its network, as in --architecture torchvision:resnet18 or timm:NAME"
LIBRARIES = ("torch", "torchvision", "timm")
_PICKLE_BYTES = 16 << 20
_OF_A_MODULE = b"_forward_hooks"  # Every pickled nn.Module has this attribute.
_GLOBAL = re.compile(rb"c([A-Za-z_][\w.]{0,200})\n[A-Za-z_][\w.]{0,200}\n")
_MAX_CODE_FILES = 2000


@dataclass(frozen=True)
class Architecture:
    library: str
    name: str
    key: str | None = None  # Which of a checkpoint's sets of weights to load.
    transform_input: bool | None = None

    def __str__(self) -> str:
        return f"{self.library}:{self.name}"


def read_architecture(given: str) -> Architecture:
    """Reads LIBRARY:NAME[,key=KEY][,transform_input=true|false]."""
    first, *rest = (each.strip() for each in given.split(","))
    if not (found := re.fullmatch(r"(torchvision|timm):([\w.-]+)", first)):
        raise SetupError(f"--architecture takes torchvision:NAME or timm:NAME; got {given[:100]!r}")
    for option in rest:
        if not re.fullmatch(r"key=.+|transform_input=(true|false)", option):
            raise SetupError(
                f"--architecture's options are key=KEY and transform_input=true|false; got {option[:100]!r}"
            )
    options = dict(option.split("=", 1) for option in rest)
    transforms = {"true": True, "false": False}.get(options.get("transform_input", ""))
    return Architecture(found[1], found[2], options.get("key"), transforms)


def is_safetensors(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(10)[8:] == b'{"'


def weights_in(files: ModelFiles) -> Path:
    """Returns the one file that --architecture is for."""
    names = [name for name in files.names if name.endswith(SUFFIXES) or not files.is_folder]
    if names[1:]:
        raise SetupError(
            f"{files.source} holds several files of weights; give one of: {', '.join(names[:8])}"
        )
    if not names or not (is_safetensors(path := files.path(names[0])) or is_pickled(path)):
        raise SetupError(
            f"{files.source} is no file of torch.save or safetensors, so --architecture does not apply"
        )
    return path


def holds_a_module(path: Path) -> bool:
    return _OF_A_MODULE in _pickle_in(path)


def code_folder(files: ModelFiles, path: Path) -> Path | None:
    """The folder whose Python files may define a model's classes. Code from elsewhere is never imported."""
    return path.parent if is_a_path(files.source) else None


def code_of(files: ModelFiles, path: Path) -> list[Path]:
    """Returns the Python files that a whole model may run, for the cache's key."""
    folder = code_folder(files, path)
    modules = {name.decode() for name in _GLOBAL.findall(_pickle_in(path))}
    tops = {name.partition(".")[0] for name in modules} - {
        *LIBRARIES,
        *sys.stdlib_module_names,
        "__builtin__",
    }
    found = code_in(folder) if folder and tops else []
    for root, top in itertools.product(filter(None, (folder, *sys.path)), tops - {"__main__"}):
        inside = (each for each in files_under(Path(root, top)) if each.suffix == ".py")
        found += [Path(root, f"{top}.py"), *itertools.islice(inside, _MAX_CODE_FILES)]
    return sorted(set(filter(Path.is_file, found)))


def library_versions() -> tuple[str, ...]:
    """The libraries supply a network's code, so a build depends on their versions."""
    return tuple(f"{name} {each.version}" for name in LIBRARIES for each in metadata.distributions(name=name))


def _pickle_in(path: Path) -> bytes:
    if not (names := [name for name in names_in(path) or () if name.partition("/")[2] == "data.pkl"]):
        with path.open("rb") as file:  # In the older format, the pickles come before the weights.
            return file.read(_PICKLE_BYTES)
    try:
        with zipfile.ZipFile(path) as archive, archive.open(names[0]) as member:
            return member.read(_PICKLE_BYTES)
    except Exception as error:
        raise SetupError(f"{path.name} is corrupt: {one_line(error)}") from None
