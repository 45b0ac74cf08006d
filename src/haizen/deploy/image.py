"""A container's build context: a model, the haizen that checked it, and an entry point."""

import contextlib
import json
import re
import shlex
import shutil
import sys
import tempfile
import zipfile
from collections.abc import Sequence
from dataclasses import replace
from importlib import metadata
from pathlib import Path

from haizen.artifacts.changes import CONTEXT_MARK
from haizen.artifacts.kinds import (
    MLFLOW,
    MLFLOW_FILE,
    PIPELINE,
    ROUTINE,
    is_a_path,
    kind_for,
    split_python_source,
)
from haizen.artifacts.relative import file_in
from haizen.artifacts.unpack import unpack
from haizen.core.errors import SetupError
from haizen.core.model_spec import CompileOrder
from haizen.core.strict import hint
from haizen.deploy.private_files import (
    LeftOut,
    PrivateFiles,
    check_the_steps_samples,
    fit_to_travel,
    tell_of,
)
from haizen.host import child
from haizen.host.log import log
from haizen.host.wheel import write_wheel
from haizen.server.state.records import Snapshot, SnapshotPaths

_ROOT = Path("/opt/haizen")
USER = 10001
# The image's user has no account, so libraries that look up its name or home folder need these.
ENVIRONMENT = {"HOME": "/tmp", "USER": "haizen", "HAIZEN_HOME": "/tmp/haizen"}
_OUR_FILES = re.compile(
    r"\.haizen-image|Dockerfile|entrypoint|model|(requirements|constraints)\.txt|haizen-.*\.whl"
)
# The image pins these packages, since a bundle's checks must run again under any other version of them.
_ENGINES = (
    "onnxruntime",
    "openvino",
    "numpy",
    "pillow",
    "tokenizers",
    "tensorflow",
    "torch",
    "scikit-learn",
    "xgboost-cpu",
    "lightgbm",
)
# These settings are refused for an archive, because it is compiled in the container, which lacks them.
_ONLY_FOR_A_BUNDLE = (
    "task",
    "pooling",
    "normalize",
    "pixel_range",
    "max_megapixels",
    "detection",
    "preprocess",
    "labels",
    "architecture",
    "exact_decoding",
    "input_shapes",
)
_SYSTEM_PACKAGES = {"pmml": "default-jre-headless", "lightgbm": "libgomp1"}
_SIGNS = {
    "torch": re.compile(rb"^\s*(import|from) (torch|ts\.)", re.MULTILINE),
    "tensorflow": re.compile(rb"^\s*(import|from) (tensorflow|keras)\b", re.MULTILINE),
    "aws": re.compile(rb"^\s*(import|from) boto3", re.MULTILINE),
}


def write_context(order: CompileOrder, extras: Sequence[str], base: str | None) -> None:
    """Writes the build context to `order.output`. An order with no source gives an image with no model."""
    folder = Path(order.output).absolute()
    present = {path.name for path in folder.iterdir()} if folder.is_dir() else set()
    foreign = {name for name in present if CONTEXT_MARK not in present or not _OUR_FILES.fullmatch(name)}
    if folder.is_file() or foreign:
        what = f"holds {min(foreign)}, which haizen did not write" if foreign else "is a file"
        raise SetupError(f"{order.output} {what}, so it will not be overwritten")
    known = metadata.metadata("haizen").get_all("Provides-Extra") or []
    for extra in set(extras) - set(known):
        raise SetupError(f"there is no extra {extra!r}; {hint(extra, known, 'extras')}")
    base = base or "python:{}.{}-slim".format(*sys.version_info)
    if not re.fullmatch(r"[\w][\w./:@-]*", base):
        raise SetupError(f"{base!r} is not an image's name")
    for name in (each for each in order.spec.env if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", each)):
        raise SetupError(f"--env {name[:100]} cannot be a container's variable; use letters, digits and '_'")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".haizen-", dir=folder.parent) as temporary:
        partial = Path(temporary)
        (partial / CONTEXT_MARK).write_text("`haizen image` wrote this folder, and may replace it.\n")
        needed, requirements = set[str](), b""
        if order.source:
            copy = _copy_the_model(order, partial / "model")
            kept = Snapshot("model", order.spec, copy)
            needed, requirements = _needs(kept.order(order.name, partial), copy)
            order = kept.order(order.name, _ROOT)
        (partial / "requirements.txt").write_bytes(requirements)
        (partial / "constraints.txt").write_text("".join(_pins(requirements)))
        (partial / "entrypoint").write_text(_entry_point(order))
        (partial / "Dockerfile").write_text(
            _dockerfile(base, write_wheel(partial).name, sorted({*extras, *needed}), bool(order.source))
        )
        for path in partial.rglob("*"):  # The image's user does not own the files, but must read them.
            path.chmod(0o755 if path.is_dir() or path.stat().st_mode & 0o100 else 0o644)
        folder.mkdir(exist_ok=True)
        folder.chmod(0o700)  # The files are world-readable, so the folder keeps other users out.
        for old in (folder / name for name in present):
            shutil.rmtree(old) if old.is_dir() else old.unlink()
        for path in partial.iterdir():
            shutil.move(path, folder)
    if order.spec.env:
        flags = " ".join(f"-e {name}=..." for name in order.spec.env)
        log.info(
            f"the image holds no value of --env, and does not start without them, as in: docker run {flags}"
        )


def _copy_the_model(order: CompileOrder, model: Path) -> SnapshotPaths:
    options = order.spec
    if not options.keep_samples:
        check_the_steps_samples(order.source, "give --keep-samples")
    copy = child.call("write-snapshot", replace(order, output=str(model)), SnapshotPaths)
    for name in () if copy.is_compiled else _ONLY_FOR_A_BUNDLE:
        if options.given([name]):
            flag = f"--{name.replace('_', '-')}"
            raise SetupError(
                f"{flag} would not reach the container; give it there, or compile a bundle first"
            )
    _leave_out_what_is_private(order, model)
    if not (model / file_in(copy.source)).exists():
        raise SetupError(f"{order.source} cannot be left out; take the secret out of it")
    return copy


def _leave_out_what_is_private(order: CompileOrder, model: Path) -> None:
    private = PrivateFiles(samples=_copies_of_the_samples(order, model))
    left_out: LeftOut = {}
    for path in sorted(filter(Path.is_file, model.rglob("*"))):
        if reason := private.reason_to_leave_out(path, model):
            left_out.setdefault(reason, []).append(path.name)
            path.unlink()
        elif (fit := fit_to_travel(path, model.parent, bool(order.spec.keep_samples))) != path:
            fit.replace(path)
    tell_of(left_out, "the image")


def _copies_of_the_samples(order: CompileOrder, model: Path) -> list[Path]:
    """Finds where the samples ended up, if they lie within a folder that was copied whole."""
    if not order.spec.samples or order.spec.keep_samples:
        return []
    samples, copies = Path(order.spec.samples).expanduser().resolve(), []
    for source, name in ((order.source, "files"), (order.spec.artifacts, "artifacts")):
        if source and is_a_path(source):
            path = Path(file_in(source)).expanduser()
            folder = (path if path.is_dir() else path.parent).resolve()
            if folder == samples and (model / name).is_dir():
                raise SetupError(f"--samples {order.spec.samples} is the model's own folder, which is copied")
            copies += [model / name / samples.relative_to(folder)] if samples.is_relative_to(folder) else []
    return copies


def _needs(order: CompileOrder, copy: SnapshotPaths) -> tuple[set[str], bytes]:
    """Returns the extras of haizen that the model's files need, and the model's requirements.txt."""
    path = Path((split_python_source(order.source) or (order.source,))[0])
    if copy.is_compiled:
        with zipfile.ZipFile(path) as bundle:
            return _extras_of(bundle), b""
    with tempfile.TemporaryDirectory() as scratch:
        folder = path if path.is_dir() else path.parent
        if path.is_file() and path.suffix != ".py" and kind_for(order) is not PIPELINE:
            unpack(path, folder := Path(scratch, "unpacked"), path.name)
        code = b"\n".join(each.read_bytes() for each in folder.rglob("*.py"))
        found = {extra for extra, sign in _SIGNS.items() if sign.search(code)}
        found |= {"vertex"} if kind_for(order) is ROUTINE else set()
        if kind_for(order) is MLFLOW:
            loaders = re.findall(
                r"mlflow\.(sklearn|xgboost|lightgbm)\b", (folder / MLFLOW_FILE).read_text("utf-8")
            )
            found |= {"mlflow", *loaders}
        found |= {"sagemaker"} if any(folder.rglob("saved_model.pb")) or b"import joblib" in code else set()
        found |= {"torch"} if any(any(folder.rglob(each)) for each in ("MAR-INF", "*.mar", "*.pt")) else set()
        for each in folder.rglob("*.haizen"):  # These are the bundles of a pipeline's steps.
            with zipfile.ZipFile(each) as bundle:
                found |= _extras_of(bundle)
        lists = [
            each for each in (folder / "requirements.txt", folder / "code/requirements.txt") if each.is_file()
        ]
        return found, lists[0].read_bytes() if lists else b""


def _extras_of(bundle: zipfile.ZipFile) -> set[str]:
    model = json.loads(bundle.read("manifest.json"))["model"]
    named = model["task"].get("extra", "").split(",") + ["tensorflow"] * bool(model.get("reference"))
    return set(filter(None, named))


def _pins(requirements: bytes) -> list[str]:
    """Pins each engine to its installed version, unless the model's requirements constrain it."""
    pins = []
    for name in _ENGINES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            if not re.search(rb"(?im)^%s\s*[=<>~!]" % name.encode(), requirements):
                pins.append(f"{name}=={metadata.version(name).partition('+')[0]}\n")
    return pins


def _entry_point(order: CompileOrder) -> str:
    run = order.spec
    if run.keep_live_samples:
        raise SetupError("--keep-live-samples would name a folder of this machine; give it to the container")
    if run.agree_on and not run.optimize:
        raise SetupError("--agree-on is a setting of --optimize")
    words = [f"{_ROOT}/venv/bin/haizen", "serve"]
    words += ["--container", f"{order.name}={order.source}"] if order.source else ["--host=0.0.0.0"]
    settings = {
        "command": shlex.join(run.command_words),
        **{
            name: getattr(run, name)
            for name in (
                "health_route",
                "predict_route",
                "concurrency",
                "start_timeout",
                "timeout",
                "agree_on",
            )
        },
        "artifacts": run.artifacts,
        "min_agreement": run.optimize and order.spec.min_agreement,
    }
    words += ["--optimize"] * bool(run.optimize) + ["--no-optimize"] * (run.optimize is False)
    words += ["--no-compile-handler"] * (run.compile_handler is False)
    words += [f"--{name.replace('_', '-')}={value}" for name, value in settings.items() if value]
    words += [f"--resource={name}={amount}" for name, amount in run.resources.items()]
    return f"""#!/bin/sh
# SageMaker passes "serve", and Vertex AI nothing. Any other arguments are flags of `haizen serve`.
if [ "$1" = serve ]; then shift; fi
{"".join(map(_passing_on, run.env))}exec {shlex.join(words)} "$@"
"""


def _passing_on(name: str) -> str:
    """Returns a shell line that passes a variable on to the model. The value may be a secret, so it comes
    from the container's environment or --env flag, and is not stored in the image.
    """
    value = f"${{{name}?the model needs this variable}}"
    return f"""case " $*" in *" --env"[=\\ ]{name}=*) ;; *) set -- "--env={name}={value}" "$@" ;; esac\n"""


def _dockerfile(base: str, wheel: str, extras: Sequence[str], has_a_model: bool) -> str:
    package = f"{_ROOT}/setup/{wheel}" + (f"[{','.join(extras)}]" if extras else "")
    system = " ".join(name for extra, name in _SYSTEM_PACKAGES.items() if extra in extras or "all" in extras)
    apt = system and f"RUN apt-get update && apt-get install -y --no-install-recommends {system}\n"
    # KubeRay starts `ray` from a login shell, which resets PATH.
    link = f"RUN ln -s {_ROOT}/venv/bin/ray /usr/local/bin/ray\n" * bool({"ray", "all"} & {*extras})
    model = f"COPY model {_ROOT}/model\n" * has_a_model
    env = " ".join(f"{name}={value}" for name, value in ENVIRONMENT.items())
    return f"""FROM {base}
{apt}COPY {wheel} requirements.txt constraints.txt {_ROOT}/setup/
RUN python3 -m venv {_ROOT}/venv \\
    && {_ROOT}/venv/bin/pip install --no-cache-dir --constraint {_ROOT}/setup/constraints.txt \\
        --requirement {_ROOT}/setup/requirements.txt '{package}'
{link}{model}COPY entrypoint {_ROOT}/entrypoint
LABEL com.amazonaws.sagemaker.capabilities.accept-bind-to-port=true
ENV {env} PATH={_ROOT}/venv/bin:$PATH
USER {USER}:{USER}
EXPOSE 8080
ENTRYPOINT ["/bin/sh", "{_ROOT}/entrypoint"]
"""
