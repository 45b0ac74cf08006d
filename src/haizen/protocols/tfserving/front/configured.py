"""Keep the served models in step with a models.config."""

import asyncio
from collections.abc import Sequence

from haizen.app.catalog import Catalog
from haizen.core.errors import SetupError
from haizen.core.model_spec import CompileOrder, ModelSpec
from haizen.host.log import log
from haizen.protocols.tfserving.front.config import ConfiguredModel, read_config

_POLL_SECONDS = 1.0


class Configured:
    """It owns the models that a list has named, and leaves the server's others alone."""

    def __init__(self, catalog: Catalog, options: ModelSpec) -> None:
        self._catalog, self._options = catalog, options
        self._models: dict[str, ConfiguredModel] = {}
        self._changing = asyncio.Lock()

    def declare(self, models: Sequence[ConfiguredModel]) -> list[CompileOrder]:
        for model in models:
            self._catalog.declare(self._order(model), model.policy)
            self._models[model.name] = model
        return list(map(self._order, models))

    def _order(self, model: ConfiguredModel) -> CompileOrder:
        known = self._catalog.orders.get(model.name)
        return (
            known.changed(source=model.source)
            if known
            else CompileOrder(model.name, self._options.changed(source=model.source))
        )

    async def replace_with(self, models: Sequence[ConfiguredModel]) -> None:
        """Nothing is unloaded unless all of the new list has loaded."""
        async with self._changing:
            if taken := {model.name for model in models} & (
                self._catalog.orders.keys() - self._models.keys()
            ):
                raise SetupError(f"{min(taken)!r} is the name of a model that came from elsewhere")
            for model in models:
                if self._models.get(model.name) != model or model.name not in self._catalog.server.endpoints:
                    await self._catalog.load(self._order(model), model.policy)
                    self._models[model.name] = model
            for name in self._models.keys() - {model.name for model in models}:
                del self._models[name]
                await self._catalog.unload(name)
                del self._catalog.orders[name]

    async def watch(self, source: str) -> None:
        """A reading counts once the next one agrees, since a file that is half written may still parse."""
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
                except SetupError as error:
                    log.warning(f"{source} has changed, and is not applied in full: {error}")
            before = now
