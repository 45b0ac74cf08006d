"""Keep the served models in step with a models.config."""

import asyncio
from collections.abc import Sequence

from haizen.core.errors import HaizenError, SetupError
from haizen.core.model_spec import CompileOrder, ModelSpec
from haizen.host.log import log
from haizen.protocols.tfserving.front.config import ConfiguredModel, read_config
from haizen.server.control.sources.sources import Sources

_POLL_SECONDS = 1.0


class Configured:
    """Manages the models that a models.config names, and leaves the server's other models alone."""

    def __init__(self, sources: Sources, options: ModelSpec) -> None:
        self._sources, self._options = sources, options
        self._models: dict[str, ConfiguredModel] = {}
        self._changing = asyncio.Lock()

    def declare(self, models: Sequence[ConfiguredModel], may_resume: bool) -> list[CompileOrder]:
        for model in models:
            self._sources.declare(self._order(model), model.policy, may_resume)
            self._models[model.name] = model
        return list(map(self._order, models))

    def _order(self, model: ConfiguredModel) -> CompileOrder:
        known = self._sources.orders.get(model.name)
        return (
            known.changed(source=model.source)
            if known
            else CompileOrder(model.name, self._options.changed(source=model.source))
        )

    async def replace_with(self, models: Sequence[ConfiguredModel]) -> None:
        """Nothing is unloaded unless all of the new list has loaded."""
        async with self._changing:
            if taken := {model.name for model in models} & (
                self._sources.orders.keys() - self._models.keys()
            ):
                raise SetupError(f"{min(taken)!r} is the name of a model that came from elsewhere")
            for model in models:
                if self._models.get(model.name) != model or model.name not in self._sources.server.endpoints:
                    await self._sources.load(self._order(model), model.policy)
                    self._models[model.name] = model
            for name in self._models.keys() - {model.name for model in models}:
                del self._models[name]
                await self._sources.unload(name)
                del self._sources.orders[name]

    async def watch(self, source: str) -> None:
        """Applies the file once two polls in a row agree, since a half-written file may still parse."""
        before = applied = list(self._models.values()), ""
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            try:
                now = await asyncio.to_thread(read_config, source), ""
            except SetupError as error:
                now = [], str(error)
            if now == before != applied:
                applied = now
                try:
                    if now[1]:
                        raise SetupError(now[1])
                    await self.replace_with(now[0])
                    log.info(f"{source} has changed, and is applied")
                except HaizenError as error:
                    log.warning(f"{source} has changed, and is not applied in full: {error}")
            before = now
