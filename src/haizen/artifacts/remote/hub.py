"""`hf:owner/name[@revision]`: a repository on the Hugging Face Hub, pinned to one commit."""

import re
import shutil
from pathlib import Path, PurePosixPath
from urllib.parse import quote, urlsplit

import msgspec

from haizen.artifacts.files import ModelFiles
from haizen.artifacts.remote.download import DownloadFailed, download
from haizen.artifacts.remote.hub_errors import hub_refusal
from haizen.artifacts.remote.rate_limits import RetryBudget, seconds_asked
from haizen.core.errors import SetupError, one_line
from haizen.host.files import cache_folder, new_file
from haizen.host.quiet import disable_telemetry

_SOURCE = re.compile(r"hf:(?://)?(?P<repository>(?:\w[\w.-]*/)?\w[\w.-]*)(?:@(?P<revision>\w[\w./-]*))?")
_PAUSES = (1, 2)  # The seconds between tries, if the hub does not say how long to wait.


class _Listing(msgspec.Struct):
    commit: str
    files: dict[str, str | None]  # Maps each name to its SHA-256, where the hub gives one.
    sizes: dict[str, int] = {}


def hub_files(source: str, refresh: bool) -> ModelFiles:
    parsed = _SOURCE.fullmatch(source)
    if not parsed:
        raise SetupError(f"{source}: expected hf:owner/name or hf:owner/name@revision")
    disable_telemetry()
    repository, revision = parsed["repository"], parsed["revision"] or "main"
    folder = cache_folder("hub") / repository.replace("/", "--")
    pin = folder / f"{quote(revision, safe='')}.json"
    if pin.exists() and not refresh:
        listing = msgspec.json.decode(pin.read_bytes(), type=_Listing)
    elif not refresh and (held := _snapshot_if_offline(repository, revision)):
        listing = held
    else:
        listing = _list(source, repository, revision)
        folder.mkdir(exist_ok=True)
        with new_file(pin) as partial:
            partial.write_bytes(msgspec.json.encode(listing))
    root = folder / quote(listing.commit, safe="")

    def fetch(name: str) -> None:
        if not (root / name).exists():
            _fetch(repository, listing, name, root / name)

    names = (name for name in listing.files if _stays_inside(name))
    return ModelFiles(source, root, tuple(sorted(names)), is_folder=True, fetch=fetch, sizes=listing.sizes)


def _stays_inside(name: str) -> bool:
    path = PurePosixPath(name)
    return not path.is_absolute() and not any(part.startswith(".") for part in path.parts)


def _snapshot_if_offline(repository: str, revision: str) -> _Listing | None:
    """Lists the hub's own cache when offline. That may be stale or incomplete, so it is never pinned."""
    import huggingface_hub as hub

    config = hub.try_to_load_from_cache(repository, "config.json", revision=revision)
    if not hub.is_offline_mode() or not isinstance(config, str):
        return None
    snapshot = Path(config).parent
    held = (file.relative_to(snapshot).as_posix() for file in snapshot.rglob("*") if file.is_file())
    return _Listing(snapshot.name, dict.fromkeys(held))


def _list(source: str, repository: str, revision: str) -> _Listing:
    import huggingface_hub as hub

    budget, pauses = RetryBudget(source), iter(_PAUSES)
    while True:
        try:
            info = hub.HfApi().model_info(repository, revision=revision, files_metadata=True, timeout=60)
        except Exception as error:
            response = getattr(error, "response", None)
            status = getattr(response, "status_code", 0)
            if response is not None and status in (401, 403, 404):
                raise hub_refusal(source, response, _token()) from None
            problem = f"it answered {status}" if status else one_line(error)
            if response is not None and (status == 429 or status >= 500):
                asked = seconds_asked(response.headers)
                if (seconds := next(pauses, None) if asked is None else asked) is not None and budget.wait(
                    seconds
                ):
                    continue
                problem += f", and asks to wait {asked:,.0f} s" if asked else ""
            if isinstance(hub.try_to_load_from_cache(repository, "config.json", revision=revision), str):
                problem += "; without --refresh, HF_HUB_OFFLINE=1 uses the files that are cached"
            raise SetupError(f"cannot reach Hugging Face for {source}: {problem}") from error
        files = {file.rfilename: file.lfs.sha256 if file.lfs else None for file in info.siblings or ()}
        sizes = {file.rfilename: file.size for file in info.siblings or () if file.size is not None}
        return _Listing(info.sha or revision, files, sizes)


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
    url, token = hub.hf_hub_url(repository, name, revision=listing.commit), _token()
    credentials = {"Authorization": f"Bearer {token}"} if token else None
    try:
        download(url, destination, sha256=listing.files.get(name), credentials=credentials)
    except DownloadFailed as failure:
        # The hub lists a gated repository's files to anyone, and refuses only when one is fetched. A refusal
        # from the host that it redirects to is not about the token, which that host never gets.
        reply = failure.refusal
        if reply is not None and reply.status_code in (401, 403) and reply.url.host == urlsplit(url).hostname:
            raise hub_refusal(f"hf:{repository}", reply, token) from None
        raise


def _token() -> str | None:
    import huggingface_hub as hub
    from huggingface_hub import constants

    return None if constants.HF_HUB_DISABLE_IMPLICIT_TOKEN else hub.get_token()
