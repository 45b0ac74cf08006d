"""What must not leave this machine with a model, in an image or in a fleet's release."""

import ast
import contextlib
import hashlib
import os
import re
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from haizen.artifacts.kinds import PIPELINE, is_bundle, kind_of
from haizen.artifacts.step_files import paths_of_steps
from haizen.artifacts.unpack import unpack
from haizen.core.errors import BadInput, SetupError
from haizen.core.redaction import SECRET_VARIABLE, has_a_secret_url
from haizen.host.files import home_folder
from haizen.host.log import log
from haizen.serialization.text import searchable_text
from haizen.serialization.yaml_text import parse_yaml

_ARCHIVES = (".tar.gz", ".tgz", ".tar", ".mar", ".war")
_SECRET_NAME = re.compile(
    r".*\.(env|p12|pfx|jks|keystore|ppk|kdbx|tfstate|tfvars)|[._]netrc|\.(pgpass|pypirc|git-credentials)"
    r"|(credentials?|secrets?|passwords?|token|api[_-]?keys?)(\.(json|ya?ml|toml|ini|cfg|conf|txt))?"
    r"|client_secrets?.*\.json|service[_-]?account.*\.json|kaggle\.json|kubeconfig",
    re.IGNORECASE,
)
_SECRET_TEXT = re.compile(
    r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY(?: BLOCK)?-----"
    r'|"type"\s*:\s*"(?:service_account|authorized_user|external_account)"'
    r"|(?i:aws_secret_access_key)\W{1,6}[\w/+]{30}|\bhz_[0-9a-f]{64}|\bhf_[A-Za-z0-9]{34}\b"
)
_VARIABLE = re.compile(r"""^(?:export )?([A-Z][A-Z0-9_]{0,100})=["']?[\w/+-]{8}""", re.MULTILINE)
_SETTINGS = (".cfg", ".conf", ".ini", ".json", ".properties", ".toml", ".yaml", ".yml")
# A tokenizer's vocabulary has these words too, so a numeric value is no secret. Nor is a placeholder, which
# starts with $, < or {.
_SECRET_SETTING = re.compile(
    r"""(?:^|[\s{,])["']?(?:\w{1,40}[_.])?(?:password|passwd|secret|secret_key|api_key|access_token)["']?"""
    r""" ?[:=] ?["']?(?![$<{\[]|[\d.-]{1,20}[\s,}])[^\s"',]{6}""",
    re.IGNORECASE,
)
_SECRET_FOLDERS = {"credentials", "secrets"}
# These files are not searched for secrets. Code often names keys without holding one, and a model cannot run
# without its code.
_CODE = (".py", ".pyc", ".pyi", ".so", ".md", ".rst")
_LARGEST_SECRET_BYTES = 100_000
_CAPTURED = re.compile(r"\d{8}T\d{12}Z-[0-9a-f]{8}")
_LIVE_SAMPLE = re.compile(r"[0-9a-f]{40}\.\w+")  # --keep-live-samples names each sample by its SHA-1.
_CAPTURED_REASON = "it is a captured request"
_FILES_NAMED = 10

LeftOut = dict[str, list[str]]  # Maps each reason to the names of the files left out for it.


class PrivateFiles:
    def __init__(
        self,
        secrets: Iterable[str | Path] = (),
        samples: Iterable[str | Path] = (),
        kept_samples: Iterable[str | Path] = (),
    ) -> None:
        """Each argument lists files or folders that the user has named as being of that kind."""
        self._kept_samples = [Path(each).expanduser().resolve() for each in kept_samples]
        named = {home_folder(): "it is haizen's own state"}
        named |= dict.fromkeys(map(Path, secrets), "it may hold a secret")
        named |= dict.fromkeys(map(Path, samples), "it is a sample")
        self._named = {path.expanduser().resolve(): reason for path, reason in named.items()}

    def reason_to_leave_out(self, path: Path, root: Path) -> str | None:
        """Says why `path` must not be shipped, or returns None.

        `root` is the model's folder. A private folder that contains it, such as HAIZEN_HOME, is no reason.
        """
        real, top = path.resolve(), root.resolve()
        for each in (real, *real.parents):
            if each in self._named and not top.is_relative_to(each):
                return self._named[each]
        reason = "it is hidden" if path.name.startswith(".") else _reason_in_the_file(path)
        is_asked_for = reason == _CAPTURED_REASON and any(map(real.is_relative_to, self._kept_samples))
        return None if is_asked_for else reason


def tell_of(left_out: LeftOut, place: str) -> None:
    for reason, names in left_out.items():
        for name in names[:_FILES_NAMED]:
            log.info(f"{name} is left out of {place}, since {reason}")
        if len(names) > _FILES_NAMED:
            log.info(f"so are {len(names) - _FILES_NAMED:,} more")


def _is_captured(path: Path) -> bool:
    if _LIVE_SAMPLE.fullmatch(path.name):
        return hashlib.sha1(path.read_bytes(), usedforsecurity=False).hexdigest() == path.stem
    return path.parent.name in ("records", "inputs") and bool(_CAPTURED.match(path.name))


def _reason_in_the_file(path: Path) -> str | None:
    if not path.is_file():
        return None
    if _is_captured(path):
        return _CAPTURED_REASON
    text = ""
    if path.suffix not in _CODE and path.stat().st_size <= _LARGEST_SECRET_BYTES:
        # A binary file may start like UTF-16 text and still hold a key in ASCII, so both are searched.
        text = f"{searchable_text(data := path.read_bytes())}\n{data.decode('ascii', 'ignore')}"
    has_a_variable = any(map(SECRET_VARIABLE.fullmatch, _VARIABLE.findall(text)))
    has_a_setting = path.suffix in _SETTINGS and _SECRET_SETTING.search(text)
    is_named = _SECRET_NAME.fullmatch(path.name) or (
        path.parent.name in _SECRET_FOLDERS and path.suffix not in _CODE
    )
    is_secret = is_named or has_a_variable or has_a_setting or _SECRET_TEXT.search(text)
    return "it may hold a secret" if is_secret else None


def fit_to_travel(path: Path, scratch: Path, keeps_samples: bool) -> Path:
    """Returns the file to ship: `path` itself, or a copy in `scratch` of a bundle without its samples.

    An archive or a requirements.txt is shipped unchanged, so one that holds anything private is refused.
    """
    if path.name == "requirements.txt":
        _check_requirements(path)
    elif path.name.lower().endswith(_ARCHIVES):
        _check_archive(path, keeps_samples)
    elif not keeps_samples and path.suffix == ".haizen" and is_bundle(path):
        return _without_samples(path, scratch)
    return path


def _check_requirements(path: Path) -> None:
    """Refuses a URL that holds a secret. A line with ${NAME} is allowed, since pip fills that in."""
    for number, line in enumerate(searchable_text(path.read_bytes()).splitlines(), 1):
        if "${" not in line and has_a_secret_url(line):
            raise SetupError(
                f"requirements.txt line {number} has a URL with a password or a signature; write ${{NAME}} "
                "in its place, and set that variable where pip runs"
            )


def _without_samples(path: Path, scratch: Path) -> Path:
    from haizen.runtime.bundles.archive import manifest_in, unpack_archive, write_archive
    from haizen.runtime.bundles.checks import read_checks
    from haizen.runtime.bundles.manifest import CHECKS_FILE

    folder = unpack_archive(path, str(path))
    if not any(check.is_sample for check in read_checks(folder / CHECKS_FILE)):
        return path
    write_archive(folder, manifest_in(path, str(path)), copy := scratch / "without-samples.haizen")
    return copy


def _check_archive(path: Path, keeps_samples: bool) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        unpack(path, folder := Path(scratch, "unpacked"), path.name)
        for here, folders, names in os.walk(folder):
            # Vendored packages are skipped, since their tests contain keys.
            folders[:] = sorted(set(folders) - {"lib", "site-packages"})
            for each in filter(Path.is_file, (Path(here, name) for name in sorted(names))):
                reason = _reason_in_the_file(each)
                if not reason and fit_to_travel(each, Path(scratch), keeps_samples) != each:
                    reason = "it holds samples"
                if reason:
                    raise SetupError(
                        f"{path.name} has {each.relative_to(folder)}, and {reason}; pack it without that"
                    )


def check_the_steps_samples(source: str, way_out: str) -> None:
    """Refuses a pipeline whose steps name samples inside its folder.

    The folder is shipped whole, and the steps would not start if their samples were left out.
    """
    for file in paths_of_steps(source):
        if file.is_file() and kind_of(str(file)) is PIPELINE:
            for given in _samples_named_in(file):
                if (file.parent / given).resolve().is_relative_to(file.parent.resolve()):
                    raise SetupError(
                        f"{file.name} names the samples {given}, which would travel with it; "
                        f"compile that step to a bundle first, or {way_out}"
                    )


def _samples_named_in(file: Path) -> Iterator[str]:
    with contextlib.suppress(SyntaxError, BadInput, LookupError, TypeError, AttributeError):
        if file.suffix == ".py":
            for node in ast.walk(ast.parse(file.read_bytes())):
                if isinstance(node, ast.keyword) and node.arg == "samples":
                    parts = (each.value for each in ast.walk(node) if isinstance(each, ast.Constant))
                    yield from (each for each in parts if isinstance(each, str))
        elif file.suffix.lower() != ".war":
            steps = parse_yaml(file.read_bytes(), file.name)["steps"].values()
            yield from (str(step["samples"]) for step in steps if step.get("samples"))
