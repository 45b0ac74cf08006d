"""Installs a model's own packages with uv, into a cached folder whose packages override the server's."""

import functools
import os
import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from haizen.core.errors import BadInput, SetupError
from haizen.host.files import cache_folder, cache_key, lock_for, new_folder, sha256_of
from haizen.host.lifetime import die_with
from haizen.host.log import log
from haizen.serialization.text import decode_text

# uv reads none of pip's settings, and machines behind a mirror or a proxy have set those.
_FROM_PIP = {
    "PIP_INDEX_URL": "UV_INDEX_URL",
    "PIP_EXTRA_INDEX_URL": "UV_EXTRA_INDEX_URL",
    "PIP_CERT": "SSL_CERT_FILE",
}
# Requirements files are written for pip, which takes the best version from any of their indexes.
_LIKE_PIP = {"UV_INDEX_STRATEGY": "unsafe-best-match"}
# Python reads .pth files only in site directories, so the folder registers itself as one.
_SITE = "import os, site\n\nsite.addsitedir(os.path.dirname(__file__))\n"


def packages_for(requirements: Path, origin: str, provided: tuple[str, ...] = ()) -> str | None:
    """Returns the folder with the required packages, or None if the server's own packages suffice.

    The `provided` packages are never installed, since the server's own stand in for any version.
    """
    excluded = ("haizen", *provided)
    lines, installed = _lines(requirements, origin), _installed()
    if all(_is_met(line, installed, excluded) for line in lines):
        return None
    key = cache_key(sys.version, sorted(installed.items()), _contents(requirements, origin, set()), *provided)
    folder = cache_folder("environments") / key
    with lock_for(folder):
        if not folder.is_dir():
            log.info(f"installing what {origin} asks for")
            with new_folder(folder) as partial:
                _install(requirements, origin, installed, excluded, partial)
    return str(folder)


def _lines(requirements: Path, origin: str) -> list[str]:
    try:
        text = decode_text(requirements.read_bytes())
    except BadInput as error:
        raise SetupError(f"{origin}: {error}") from None
    return [kept for line in text.splitlines() if (kept := re.sub(r"(^|\s)#.*", "", line).strip())]


def _installed() -> dict[str, str]:
    found = [(each.metadata["Name"], each.version) for each in metadata.distributions()]
    return {canonicalize_name(name): version for name, version in reversed(found) if name}


def _is_met(line: str, installed: dict[str, str], excluded: tuple[str, ...]) -> bool:
    try:
        requirement = Requirement(line)
        name = canonicalize_name(requirement.name)
        if name in excluded or (requirement.marker and not requirement.marker.evaluate()):
            return True
        is_plain = name in installed and not requirement.extras and not requirement.url
        return is_plain and requirement.specifier.contains(installed[name], prereleases=True)
    except (InvalidRequirement, InvalidVersion):
        return False


def _contents(requirements: Path, origin: str, seen: set[Path]) -> list[object]:
    """Returns what the cache key must cover: the file's lines, and the local files that they name."""
    seen.add(requirements.resolve())
    lines = _lines(requirements, origin)
    contents: list[object] = [lines]
    for word in (word for line in lines for word in re.split(r"[\s=]+", line)):
        path = requirements.parent / word.removeprefix("file://")
        if not word or not os.path.exists(path) or path.resolve() in seen:  # noqa: PTH110 (it may be too long)
            continue
        if path.suffix in (".txt", ".in"):
            contents.append(_contents(path, f"{origin}: {word}", seen))
        elif path.is_file():
            contents.append(sha256_of(path))
        else:
            files = (
                file for pattern in ("*.whl", "*.tar.gz", "*.toml", "**/*.py") for file in path.glob(pattern)
            )
            contents.append(sorted(sha256_of(file) for file in files if "build" not in file.parts))
    return contents


def _install(
    requirements: Path, origin: str, installed: dict[str, str], left_out: tuple[str, ...], folder: Path
) -> None:
    uv = functools.partial(_uv, requirements.parent, origin)
    # haizen is never installed: the model runs inside this one, and a package of that name on an index could
    # be anyone's.
    excluded = folder / "excluded.txt"
    excluded.write_text("\n".join(left_out))
    install = ("install", "--target", folder, "--compile-bytecode", "--excludes", excluded)
    if any("--hash" in line for line in _lines(requirements, origin)):
        uv(*install, "--requirement", requirements)  # Resolving first would drop the hashes.
    else:
        # uv keeps the versions in its output file where it can, so only what must differ is installed.
        pins, had = folder / "pins.txt", {f"{n}=={v}" for n, v in installed.items() if _is_version(v)}
        pins.write_text("\n".join(sorted({pin.partition("+")[0] for pin in had})))
        emit = (
            "--emit-index-url",
            "--emit-find-links",
            "--emit-build-options",
            "--no-header",
            "--no-annotate",
        )
        uv("compile", requirements, "--output-file", pins, "--excludes", excluded, *emit)
        had |= {pin.partition("+")[0] for pin in had}
        pins.write_text("\n".join(line for line in pins.read_text().splitlines() if line not in had))
        uv(*install, "--no-deps", "--requirement", pins)
        pins.unlink()  # An index's URL may hold a password.
    excluded.unlink()
    (folder / "sitecustomize.py").write_text(_SITE)


def _is_version(text: str) -> bool:
    try:
        return bool(Version(text))
    except InvalidVersion:
        return False


def _uv(cwd: Path, origin: str, *arguments: str | Path) -> None:
    from uv import find_uv_bin

    inherited = {ours: os.environ[pips] for pips, ours in _FROM_PIP.items() if os.environ.get(pips)}
    finished = subprocess.run(
        [find_uv_bin(), "pip", *arguments, "--python", sys.executable, "--quiet", "--color", "never"],
        cwd=cwd,
        env=_LIKE_PIP | inherited | dict(os.environ) | {"UV_PYTHON_DOWNLOADS": "never"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        preexec_fn=functools.partial(die_with, os.getpid()),
    )
    if finished.returncode:
        cause = " ".join(re.sub(r"[×╰╭├│─▶]", " ", finished.stderr).split()).removeprefix("error: ")  # noqa: RUF001
        raise SetupError(f"{origin} cannot be installed: {cause[:1200]}")
