"""`hf:owner/name[@revision]`: a repository on the Hugging Face Hub, pinned to one commit."""

import re
import shutil
from pathlib import Path, PurePosixPath
from urllib.parse import quote

import msgspec

from haizen.core.errors import SetupError, one_line
from haizen.host.files import cache_folder, new_file
from haizen.host.quiet import disable_telemetry
from haizen.sources.download import download
from haizen.sources.files import ModelFiles

_SOURCE = re.compile(r"hf:(?://)?(?P<repository>(?:\w[\w.-]*/)?\w[\w.-]*)(?:@(?P<revision>\w[\w./-]*))?")


class _Listing(msgspec.Struct):
    commit: str
    files: dict[str, str | None]  # Names, with the SHA-256 where the hub gives one.


def hub_files(source: str, refresh: bool) -> ModelFiles:
    parsed = _SOURCE.fullmatch(source)
    if not parsed:
        raise SetupError(f"{source}: expected hf:owner/name or hf:owner/name@revision")
    disable_telemetry()
    repository, revision = parsed["repository"], parsed["revision"] or "main"
    folder = cache_folder("hub") / repository.replace("/", "--")
    pin = folder / f"{quote(revision, safe='')}.json"
    if refresh or not pin.exists():
        listing = _list(source, repository, revision)
        folder.mkdir(exist_ok=True)
        with new_file(pin) as partial:
            partial.write_bytes(msgspec.json.encode(listing))
    listing = msgspec.json.decode(pin.read_bytes(), type=_Listing)
    root = folder / quote(listing.commit, safe="")

    def fetch(name: str) -> None:
        if not (root / name).exists():
            _fetch(repository, listing, name, root / name)

    names = (name for name in listing.files if _stays_inside(name))
    return ModelFiles(source, root, tuple(sorted(names)), is_folder=True, fetch=fetch)


def _stays_inside(name: str) -> bool:
    path = PurePosixPath(name)
    return not path.is_absolute() and not any(part.startswith(".") for part in path.parts)


def _list(source: str, repository: str, revision: str) -> _Listing:
    import huggingface_hub as hub

    try:
        info = hub.HfApi().model_info(repository, revision=revision, files_metadata=True, timeout=60)
    except Exception as error:
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status in (401, 403, 404):
            raise SetupError(
                f"{source} was not found on Hugging Face (status {status}); check the name, "
                "and set HF_TOKEN if the model is private or gated"
            ) from error
        config = hub.try_to_load_from_cache(repository, "config.json", revision=revision)
        if not isinstance(config, str):
            raise SetupError(f"cannot reach Hugging Face for {source}: {one_line(error)}") from error
        snapshot = Path(config).parent
        held = (file.relative_to(snapshot).as_posix() for file in snapshot.rglob("*") if file.is_file())
        return _Listing(snapshot.name, dict.fromkeys(held))
    files = {file.rfilename: file.lfs.sha256 if file.lfs else None for file in info.siblings or ()}
    return _Listing(info.sha or revision, files)


def _fetch(repository: str, listing: _Listing, name: str, destination: Path) -> None:
    import huggingface_hub as hub

    held = hub.try_to_load_from_cache(repository, name, revision=listing.commit)
    if isinstance(held, str):
        destination.parent.mkdir(parents=True, exist_ok=True)
        with new_file(destination) as partial:
            shutil.copyfile(held, partial)
        return
    if hub.is_offline_mode():
        raise SetupError(f"hf:{repository} has no cached {name}, and HF_HUB_OFFLINE is set")
    # The hub's own client starts again from zero after an interrupted run; ours resumes.
    token = hub.get_token()
    download(
        hub.hf_hub_url(repository, name, revision=listing.commit),
        destination,
        sha256=listing.files.get(name),
        credentials={"Authorization": f"Bearer {token}"} if token else None,
    )
