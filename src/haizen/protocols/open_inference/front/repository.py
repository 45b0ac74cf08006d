"""The repository calls. The repository is the sources that the server was given, and those uploaded since."""

import asyncio
import shutil
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

from haizen.artifacts.versions import CONFIG_FILE, config_of, is_version
from haizen.core.errors import BadInput, NotFound, SetupError
from haizen.core.model_spec import CompileOrder, ModelSpec
from haizen.core.specs import checked_name
from haizen.protocols.open_inference.front import model_config
from haizen.serialization.text import decode_base64, preview
from haizen.server.control.sources.sources import Sources


class Repository:
    def __init__(self, sources: Sources) -> None:
        self._sources = sources
        self._uploads: dict[str, Path] = {}

    def index(self, only_ready: bool) -> list[dict[str, str]]:
        endpoints = self._sources.server.endpoints
        rows = [
            (name, str(each.number), "READY" if each.can_answer else "LOADING", "")
            for name, endpoint in endpoints.items()
            for each in endpoint.deployments
        ]
        rows += [(name, str(n), "LOADING", "") for name, each in endpoints.items() for n in each.loading]
        rows += [
            (name, "", "UNAVAILABLE", "unloaded") for name in self._sources.orders if name not in endpoints
        ]
        keys = ("name", "version", "state", "reason")
        return [dict(zip(keys, row, strict=True)) for row in rows if row[2] == "READY" or not only_ready]

    async def load(self, name: str, parameters: Mapping[str, Any]) -> None:
        files = {
            key.removeprefix("file:"): data for key, data in parameters.items() if key.startswith("file:")
        }
        if not files and name not in self._sources.orders:
            raise self._unknown(name)
        config = _checked_config(parameters["config"]) if "config" in parameters else None
        try:
            await (self._upload(name, files, config) if files else self._reload(name, config))
        except SetupError as error:
            raise BadInput(f"failed to load {name!r}: {error}") from None

    async def _reload(self, name: str, config: bytes | None) -> None:
        order = self._sources.orders[name]
        if config is not None:
            given, own = model_config.read(config), await asyncio.to_thread(config_of, order.source)
            is_batched_alike = given.is_unbatched in (None, bool(own.is_unbatched))
            rest = replace(given, usual_file=own.usual_file, is_unbatched=own.is_unbatched)
            if rest != own or not is_batched_alike:
                raise SetupError(
                    "config changes its version_policy, default_model_filename, a reshape, "
                    "or whether max_batch_size is 0; "
                    f"write that into its {CONFIG_FILE}, or send its files too"
                )
        await self._sources.load(order)

    async def _upload(self, name: str, files: Mapping[str, Any], config: bytes | None) -> None:
        checked_name(name, "a model")
        folder = self._sources.server.scratch.new_path()
        try:
            await asyncio.to_thread(_write, folder, files)
            if config:
                await asyncio.to_thread((folder / CONFIG_FILE).write_bytes, config)
            await self._sources.load(CompileOrder(name, ModelSpec(source=str(folder))))
        except (SetupError, BadInput):
            shutil.rmtree(folder, ignore_errors=True)
            raise
        if earlier := self._uploads.get(name):
            shutil.rmtree(earlier, ignore_errors=True)
        self._uploads[name] = folder

    async def unload(self, name: str) -> None:
        if name not in self._sources.orders:
            raise self._unknown(name)
        await self._sources.unload(name)

    def _unknown(self, name: str) -> NotFound:
        return NotFound(
            f"there is no model named {name[:100]!r}; the repository has: {', '.join(self._sources.orders)}"
        )


def _checked_config(given: Any) -> bytes:
    try:
        model_config.read(text := model_config.as_text(given))
    except (BadInput, RecursionError) as error:
        raise BadInput(f"config: {error}") from None
    return text


def _write(folder: Path, files: Mapping[str, Any]) -> None:
    for name, data in files.items():
        parts = PurePosixPath(name).parts
        if len(parts) < 2 or not is_version(parts[0]) or ".." in parts or not isinstance(data, str | bytes):
            raise BadInput(f"a file is given as file:VERSION/NAME, with its contents; got {preview(name)}")
        try:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(data if isinstance(data, bytes) else decode_base64(data))
        except (OSError, ValueError) as error:
            raise BadInput(
                f"cannot store the file {preview(name)}: {getattr(error, 'strerror', error)}"
            ) from None
