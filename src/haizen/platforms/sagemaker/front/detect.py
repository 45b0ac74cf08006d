"""Whether a source is laid out for SageMaker. Only unpacking tells for sure."""

import os
from pathlib import Path
from urllib.parse import urlsplit

from haizen.host.quiet import say
from haizen.platforms.sagemaker.handlers import hooks_in, program
from haizen.sources import buckets

_ARCHIVE_SUFFIXES = (".tar.gz", ".tgz", ".tar")
_DEPTHS = ("", "*/", "*/*/", "*/*/*/")


def may_be_an_archive(source: str) -> bool:
    """It may block."""
    if source.startswith("hf:"):
        return False
    path = urlsplit(source).path if source.startswith(("http://", "https://")) else source
    if path.endswith(_ARCHIVE_SUFFIXES):
        return True
    folder = _copy_from_a_bucket(source) if source.startswith(buckets.SCHEMES) else Path(source).expanduser()
    if folder is None or not folder.is_dir() or (folder / "MAR-INF").is_dir():
        return False
    is_a_model = any(any(folder.glob(each)) for each in ("config.json", "*.onnx", "onnx/*.onnx"))
    if script := _handler_in(folder):
        if is_a_model:
            say(f"warning: {source} is served without {script.relative_to(folder)}; a .tar.gz would run it")
        return not is_a_model
    has_named_models = any(any(folder.glob(f"{depth}saved_model.pb")) for depth in _DEPTHS[2:])
    return not is_a_model and (has_named_models or bool(os.environ.get("SAGEMAKER_SUBMIT_DIRECTORY")))


def _copy_from_a_bucket(source: str) -> Path | None:
    """Only if it might be one: of a folder of versions, most are never needed."""
    try:
        names = buckets.listing(source)
    except buckets.Unreachable:
        names = None
    if names is None or any(
        name.endswith(".py") or (name.endswith("/saved_model.pb") and name.count("/") > 1) for name in names
    ):
        return files.root if (files := buckets.bucket_files(source, refresh=False)).is_folder else None
    return None


def _handler_in(folder: Path) -> Path | None:
    """Outside code/, many a folder has a script of that name for another purpose."""
    name = Path(program()).name
    for path in (p for d in _DEPTHS for end in ("code/*.py", name) for p in sorted(folder.glob(d + end))):
        is_in_place = path.name == name and (path.parent.name == "code" or "SAGEMAKER_PROGRAM" in os.environ)
        if is_in_place or hooks_in(path):
            return path
    return None
