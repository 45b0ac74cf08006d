"""A release's files on the publisher's side: packed, named by their digests, and stored or served."""

import asyncio
import contextlib
import os
import shutil
import tempfile
from collections.abc import AsyncIterator, Iterable, Iterator
from pathlib import Path

from starlette.responses import FileResponse
from starlette.types import Message

from haizen.artifacts.kinds import YAML_SUFFIXES
from haizen.artifacts.relative import file_in
from haizen.artifacts.snapshots.pack import pack
from haizen.artifacts.step_files import paths_of_steps
from haizen.core.errors import Cancelled, SetupError
from haizen.core.messages import Result, header
from haizen.core.redaction import SECRET_VARIABLE
from haizen.deploy.edge.fleet.release import CARRIED, File
from haizen.deploy.edge.group import Workload, from_folder
from haizen.deploy.edge.http import address_of
from haizen.deploy.private_files import (
    LeftOut,
    PrivateFiles,
    check_the_steps_samples,
    fit_to_travel,
    tell_of,
)
from haizen.host.files import cache_folder, sha256_of
from haizen.host.log import log
from haizen.server.transport.http.exchange import Exchange
from haizen.server.transport.listener import Listener
from haizen.server.transport.routing import Route

_HAVE_NEIGHBOURS = (".py", ".onnx")


class Artifacts:
    """The files of a release. They stay in the cache, because a later release that changes only one model
    still refers to the other files.
    """

    def __init__(self, base: Path, url: str, secrets: Iterable[str | Path]) -> None:
        self._secrets = list(secrets)
        self._private = PrivateFiles(self._secrets)
        self._with_samples: set[Path] = set()  # The sources of models that have `keep_samples`.
        self._base, self.url, self._folder = base, url, cache_folder("releases")
        self.files: dict[str, File] = {}  # The key is `File.place`.

    def note_the_samples(self, workload: Workload) -> None:
        """Records the samples of the whole group, since one model's may lie in another model's folder."""
        samples: list[str] = []
        kept: list[str] = []
        for spec in workload.models.values():
            if spec.keep_samples:
                self._with_samples.add(Path(from_folder(self._base, file_in(spec.source))).resolve())
            if spec.samples:
                (kept if spec.keep_samples else samples).append(from_folder(self._base, spec.samples))
        self._private = PrivateFiles(self._secrets, samples, kept)

    def carry(self, workload: Workload) -> Workload:
        """Packs the workload's files, and returns the workload with release references as its paths."""
        for name, spec in workload.models.items():
            if spec.samples and not spec.keep_samples:
                raise SetupError(
                    f"{name} has samples, which every device would get; publish the bundle that "
                    "`haizen compile --samples` writes, or give it keep_samples: true"
                )
            if spec.source and not spec.keep_samples:
                check_the_steps_samples(
                    from_folder(self._base, spec.source), f"give {name} keep_samples: true"
                )
        envs = [(name, spec.env) for name, spec in workload.models.items()]
        for name, env in envs + [(name, each.env) for name, each in workload.functions.items()]:
            for variable in filter(SECRET_VARIABLE.fullmatch, env):
                raise SetupError(
                    f"{name} has {variable} in its env, and a release is not encrypted; "
                    "set it in the environment of each device's agent"
                )
        return workload.with_files(self._add)

    def _add(self, given: str) -> str:
        """Packs one file or folder, and returns the reference that replaces its path in a release."""
        path, partial = Path(from_folder(self._base, given)), self._folder / f".{os.getpid()}.partial"
        if not path.exists():
            raise SetupError(f"{path}: no such file or folder")
        names_files = len(list(paths_of_steps(str(path)))) > 1
        if (path.suffix in _HAVE_NEIGHBOURS or names_files) and path.is_file():
            if self._base.resolve().is_relative_to(path.parent.resolve()):
                log.info(f"{given} travels alone; if it needs files beside it, give it a folder of its own")
            else:
                return f"{self._add(str(path.parent))}/{path.name}"
        try:
            with tempfile.TemporaryDirectory(dir=self._folder) as scratch:
                if path.is_dir():
                    self._pack(path, partial, Path(scratch))
                else:
                    shutil.copyfile(self._fit(path, Path(scratch)), partial)
            digest, size = sha256_of(partial), partial.stat().st_size
            # An existing file is left alone, because a download resumes only if its date is unchanged.
            if not (self._folder / digest).exists():
                partial.replace(self._folder / digest)
        finally:
            partial.unlink(missing_ok=True)
        file = File(digest, path.name, size, f"{self.url.rstrip('/')}/{digest}", path.is_dir())
        self.files[file.place] = file
        return CARRIED + file.place

    def _fit(self, path: Path, scratch: Path) -> Path:
        real = path.resolve()
        keeps_samples = any(
            real.is_relative_to(each.parent if each.suffix in (".py", *YAML_SUFFIXES) else each)
            for each in self._with_samples
        )
        return fit_to_travel(path, scratch, keeps_samples)

    def _pack(self, folder: Path, destination: Path, scratch: Path) -> None:
        """Packs a folder reproducibly, so that a device does not fetch unchanged files again."""
        left_out: LeftOut = {}
        members = (
            (path.relative_to(folder).as_posix(), self._fit(path, scratch) if path.is_file() else path)
            for path in self._travelling(folder, folder, left_out)
        )
        with destination.open("w+b") as file:
            pack(members, file)
        tell_of(left_out, folder.name)

    def _travelling(self, path: Path, root: Path, left_out: LeftOut) -> Iterator[Path]:
        yield path
        for each in sorted(path.iterdir()) if path.is_dir() else ():
            if reason := self._private.reason_to_leave_out(each, root):
                left_out.setdefault(reason, []).append(each.name)
            elif each.name != "__pycache__":
                yield from self._travelling(each, root, left_out)

    def keep(self, file: File) -> None:
        """Includes a file of an earlier release. If the cache lacks it, it keeps its old URL."""
        url = f"{self.url.rstrip('/')}/{file.sha256}" if (self._folder / file.sha256).exists() else file.url
        self.files.setdefault(file.place, File(file.sha256, file.name, file.size, url, file.is_folder))

    def held(self) -> dict[str, Path]:
        paths = {file.sha256: self._folder / file.sha256 for file in self.files.values()}
        return {digest: path for digest, path in paths.items() if path.exists()}

    def route(self) -> Route:
        async def send_one(exchange: Exchange) -> None:
            if path := self.held().get(exchange.parts["digest"]):
                await _send_file(exchange, path)
            else:
                exchange.reply(Result(404, [], b""))

        return Route("GET", "/{digest}", send_one, "nothing")


async def _send_file(exchange: Exchange, path: Path) -> None:
    """Sends a file through Starlette, whose support for ranges lets a download resume."""

    async def send(message: Message) -> None:
        if exchange.is_over:
            raise Cancelled("the device left")
        if message["type"] == "http.response.start":
            size = header(message["headers"], b"content-length")
            exchange.start(message["status"], message["headers"], int(size) if size else None)
        else:
            await exchange.write(message.get("body", b""))

    scope = {
        "type": "http",
        "asgi": {"spec_version": "2.4"},
        "method": exchange.method,
        "headers": exchange.headers,
    }
    # Under ASGI 2.4 Starlette reads nothing from the client, so it needs no working `receive`.
    with contextlib.suppress(Cancelled):
        await FileResponse(path)(scope, asyncio.Future, send)
    exchange.end()


@contextlib.asynccontextmanager
async def offered(
    base: Path, serve: str | None, url: str | None, secrets: Iterable[str | Path]
) -> AsyncIterator[Artifacts]:
    artifacts = Artifacts(base, url or "", secrets)
    if not serve:
        yield artifacts
        return
    address = address_of(serve, "--serve")
    if not url and address.host in ("0.0.0.0", "::"):
        raise SetupError("--serve needs an address that the devices can reach, or else --url")
    listener = Listener(address, [artifacts.route()], None)
    if not url and serve.isdecimal():
        log.warning(f"only devices on this machine can reach {listener.url}; give --serve HOST:PORT")
    artifacts.url, running = url or listener.url, asyncio.create_task(listener.run())
    try:
        yield artifacts
    finally:
        listener.close()
        listener.close()  # The second call ends downloads in progress.
        await running
