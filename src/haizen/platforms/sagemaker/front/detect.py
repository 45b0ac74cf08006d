"""Whether a source is laid out for SageMaker. Only unpacking tells for sure."""

import os
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import urlsplit

from haizen.artifacts.kinds import MLFLOW_FILE, MODEL, PIPELINE_FILE, kind_of
from haizen.artifacts.remote import buckets
from haizen.artifacts.unpack import inside_wrappers
from haizen.platforms.sagemaker.handlers import hooks_in, program

_ARCHIVE_SUFFIXES = (".tar.gz", ".tgz", ".tar")
_DEPTHS = ("", "*/", "*/*/", "*/*/*/")


def may_be_an_archive(source: str, env: Mapping[str, str] = {}) -> bool:
    """Whether the source may be a SageMaker archive, packed or not. `env` is the model's. It may block."""
    if source.startswith("hf:"):
        return False
    path = urlsplit(source).path if source.startswith(("http://", "https://")) else source
    if path.lower().endswith(_ARCHIVE_SUFFIXES):
        return True
    env = {**os.environ, **env}
    has_code_elsewhere = bool(env.get("SAGEMAKER_SUBMIT_DIRECTORY"))
    if source.startswith(buckets.SCHEMES):
        folder = _copy_from_a_bucket(source, has_code_elsewhere)
    else:
        folder = Path(source).expanduser()
    if folder is None or not folder.is_dir():
        return False
    if kind_of(str(root := inside_wrappers(folder))) is not MODEL or root.name == "MAR-INF":
        # The folder holds a TorchServe or MLflow model or a pipeline, so it is opened if its address does not
        # show that.
        return kind_of(source) is MODEL
    if has_code_elsewhere or handler_in(folder, env):
        return True
    is_a_model = any(any(folder.glob(each)) for each in ("config.json", "*.onnx", "onnx/*.onnx"))
    return not is_a_model and any(any(folder.glob(f"{depth}saved_model.pb")) for depth in _DEPTHS[2:])


def _copy_from_a_bucket(source: str, is_wanted: bool) -> Path | None:
    """Downloads a folder only if it might be an archive, since most numbered versions are never needed."""
    try:
        names = buckets.listing(source)
    except buckets.Unreachable:
        names = None
    if (
        is_wanted
        or names is None
        or any(
            name.endswith((".py", "MAR-INF/MANIFEST.json", PIPELINE_FILE, MLFLOW_FILE))
            or (name.endswith("/saved_model.pb") and name.count("/") > 1)
            for name in names
        )
    ):
        return files.root if (files := buckets.bucket_files(source, refresh=False)).is_folder else None
    return None


def handler_in(folder: Path, env: Mapping[str, str]) -> Path | None:
    """Finds the handler. Outside code/, a script with its name may be unrelated, so it must have a hook."""
    name = Path(program(env)).name
    for path in (p for d in _DEPTHS for end in ("code/*.py", name) for p in sorted(folder.glob(d + end))):
        is_in_place = path.name == name and (path.parent.name == "code" or "SAGEMAKER_PROGRAM" in env)
        if is_in_place or hooks_in(path):
            return path
    return None
