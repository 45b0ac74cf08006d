"""A model archive, once it is a folder: its manifest and its model-config.yaml."""

from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Literal

import msgspec
import yaml
from msgspec import Meta, Struct

from haizen.artifacts.unpack import unpack
from haizen.core.errors import BadInput, SetupError, one_line
from haizen.serialization.bounds import read_settings
from haizen.serialization.text import parse_json
from haizen.serialization.yaml_text import BoundedLoader, line_of

MANIFEST = "MAR-INF/MANIFEST.json"
_FILE_KEYS = ("serializedFile", "modelFile", "requirementsFile", "configFile")
_NOT_ACTED_ON = (
    "parallelType", "parallelLevel", "torchrun", "asyncCommunication", "sequenceMaxIdleMSec",
    "sequenceTimeoutMSec", "maxNumSequence", "maxSequenceJobQueueSize",
)  # fmt: skip
Count = Annotated[int, Meta(le=2**31 - 1)]


class OwnConfig(Struct, frozen=True, forbid_unknown_fields=True):
    retry: bool = True


class ModelConfig(Struct, frozen=True, rename="camel"):
    """The keys of model-config.yaml that the server reads. A count of 0 or less counts as unset."""

    min_workers: Count = 0
    max_workers: Count = 0
    batch_size: Count = 0
    max_batch_delay: Count = 0
    response_timeout: Count = 120
    startup_timeout: Count = 120
    job_queue_size: Count = 0
    max_retry_timeout_in_sec: Count = 300
    client_timeout_in_mills: Count = 0
    device_type: Literal["cpu", "gpu", "CPU", "GPU"] | None = None
    device_ids: tuple[int, ...] = ()
    use_job_ticket: bool = False
    use_venv: bool = False
    continuous_batching: bool = False
    sequence_batching: bool = False
    sequence_max_idle_m_sec: Count = 0
    sequence_timeout_m_sec: Count = 0
    max_num_sequence: Count = 1
    max_sequence_job_queue_size: Count = 1
    haizen: OwnConfig = OwnConfig()

    @property
    def workers(self) -> tuple[int, int] | None:
        return (self.min_workers, self.max_workers) if 0 < self.min_workers <= self.max_workers else None


class Archive(Struct, frozen=True):
    origin: str
    folder: str
    manifest: dict[str, Any]  # Handlers see this dict. It always has the key "model".
    config: ModelConfig | None = None
    config_keys: tuple[str, ...] = ()
    config_faults: tuple[str, ...] = ()

    def field(self, key: str) -> str:
        value = self.manifest["model"].get(key)
        return "" if value is None else str(value)

    @property
    def version(self) -> str:
        return self.field("modelVersion") or "1.0"

    @property
    def config_or_defaults(self) -> ModelConfig:
        return self.config or ModelConfig()

    def warnings(self, also_unused: tuple[str, ...] = ()) -> list[str]:
        where = f"{self.origin}: {self.field('configFile')}"
        unused = [key for key in self.config_keys if key in _NOT_ACTED_ON or key in also_unused]
        found = [f"{where} sets {key}, which haizen does not act on" for key in unused]
        found += [f"{where}: {fault}" for fault in self.config_faults]
        if (
            self.config
            and not self.config.workers
            and max(self.config.min_workers, self.config.max_workers) > 0
        ):
            found.append(f"{where}: minWorkers and maxWorkers count only together, with 0 < min <= max")
        return found


def open_archive(path: Path, unpack_to: Path, origin: str) -> Archive:
    """Reads an archive, unpacking it to `unpack_to` unless it is already a folder."""
    if not path.is_dir():
        unpack(path, unpack_to, origin)
    folder = _root_of(path if path.is_dir() else unpack_to).absolute()
    manifest = _read_manifest(folder / MANIFEST, origin)
    for key in _FILE_KEYS:
        _check_file(folder, manifest["model"].get(key), key, origin)
    if not (name := manifest["model"].get("configFile")):
        return Archive(origin, str(folder), manifest)
    usable, faults = {}, []
    for key, value in read_yaml(folder / name, f"{origin}: {name}").items():
        try:
            if isinstance(key, str) and value is not None:
                msgspec.convert({key: value}, ModelConfig, strict=False)
                usable[key] = value
        except msgspec.ValidationError as error:
            # This is only a warning, since TorchServe loads such a model too.
            cause, line = str(error).partition(" - at")[0], line_of(read_settings(folder / name), (key,))
            faults.append(f"{key} cannot be {value!r:.60}, and is not used: {cause} (line {line})")
    config = msgspec.convert(usable, ModelConfig, strict=False)
    return Archive(origin, str(folder), manifest, config, tuple(filter(usable.get, usable)), tuple(faults))


def _root_of(folder: Path) -> Path:
    """Returns the archive's root, which is its only subfolder if the contents are wrapped in one."""
    entries = [each for each in folder.iterdir() if each.name != "__MACOSX" and each.name[0] != "."]
    is_wrapper = len(entries) == 1 and entries[0].is_dir() and entries[0].name != "MAR-INF"
    return entries[0] if is_wrapper else folder


def _read_manifest(path: Path, origin: str) -> dict[str, Any]:
    try:
        manifest = parse_json(read_settings(path)) if path.is_file() else {"model": {}}
    except BadInput as error:
        raise SetupError(f"{origin}: {MANIFEST} is {error}") from None
    if not isinstance(manifest, dict) or not isinstance(manifest.get("model"), dict):
        raise SetupError(f'{origin}: {MANIFEST} has no "model" object')
    if str(runtime := manifest.get("runtime") or "python").lower() not in ("python", "python3"):
        raise SetupError(f"{origin} is for the runtime {runtime!r}; haizen runs only Python handlers")
    return manifest


def _check_file(folder: Path, name: Any, key: str, origin: str) -> None:
    if not name:
        return
    if not isinstance(name, str) or name.startswith("/") or ".." in PurePosixPath(name).parts:
        raise SetupError(f"{origin}: its {key}, {name!r}, is not a path inside the archive's folder")
    # Only these files must exist, since a handler may never read the others.
    if key in ("configFile", "requirementsFile") and not (folder / name).is_file():
        raise SetupError(f"{origin}: its {key}, {name!r}, is not in the archive")


def read_yaml(path: Path, origin: str) -> dict[Any, Any]:
    try:
        settings = yaml.load(read_settings(path), BoundedLoader)
    except OSError as error:
        raise SetupError(f"{origin}: {error.strerror}") from None
    except BadInput as error:
        raise SetupError(f"{origin} is {error}") from None
    except yaml.YAMLError as error:
        raise SetupError(f"{origin} is not valid YAML: {one_line(error)}") from None
    if settings is not None and not isinstance(settings, dict):
        raise SetupError(f"{origin} must hold `key: value` lines; it holds a {type(settings).__name__}")
    return settings or {}
