"""SageMaker's container contract: `haizen serve` with no source."""

from dataclasses import dataclass
from pathlib import Path

from msgspec import Struct

from haizen.core.errors import BadInput, Conflict, Forbidden, HaizenError, NotFound, SetupError
from haizen.core.messages import Result, json_result
from haizen.core.model_spec import CompileOrder, ModelSpec
from haizen.platforms.sagemaker import settings
from haizen.platforms.sagemaker.front.invocations import Invocations
from haizen.server.control.sources.sources import Sources
from haizen.server.transport.calls import HttpCall
from haizen.server.transport.routing import Route

_PAGE = 100
_SIGNS_OF_NO_MEMORY = ("SIGKILL", "MemoryError", "bad_alloc", "ResourceExhausted")


@dataclass(frozen=True)
class Container:
    model: Path | None  # None in a multi-model container.
    port: int
    options: ModelSpec = ModelSpec()  # noqa: RUF009 (frozen)
    names_the_model: bool = True  # This is False in an image that has a model of its own.


def find_container() -> Container | None:
    model = None if settings.is_multi_model() else settings.base_folder() / "model"
    if model and not model.is_dir():
        return None
    return Container(model, _port())


def container_with_its_own_model() -> Container:
    return Container(settings.base_folder() / "model", _port(), names_the_model=False)


def _port() -> int:
    return settings.count("BIND_TO_PORT", 65535) or 8080


class _OutOfMemory(HaizenError):
    status = 507


class _Load(Struct):
    model_name: str
    url: str


def container_routes(container: Container, sources: Sources, invocations: Invocations) -> list[Route]:
    route = invocations.route

    async def ping(call: HttpCall) -> Result:
        # A multi-model container stays healthy while a model loads, or SageMaker would replace it.
        return Result(200 if not container.model or sources.server.is_ready() else 503, [], b"")

    if container.model:
        return [route("*", "/ping", ping, "nothing")]
    models = _Models(sources, invocations, container.options)
    return [
        route("*", "/ping", ping, "nothing"),
        route("GET", "/models", models.list, "operate"),
        route("POST", "/models", models.load, "operate"),
        route("GET", "/models/{name}", models.describe, "operate"),
        route("DELETE", "/models/{name}", models.unload, "operate"),
        route("POST", "/models/{name}/invoke", models.invoke),
    ]


class _Models:
    """The multi-model routes. They need no key, so they load only from SageMaker's models folder."""

    def __init__(self, sources: Sources, invocations: Invocations, options: ModelSpec) -> None:
        self._sources, self._invocations, self._options = sources, invocations, options
        self._urls: dict[str, str] = {}
        self._changing: set[str] = set()

    async def load(self, call: HttpCall) -> Result:
        given, root = await call.json(_Load), (settings.base_folder() / "models").resolve()
        name = given.model_name
        if not name or "/" in name or len(name) > 1024 or "\0" in given.url:
            raise BadInput(f"model_name must be 1 to 1024 characters, with no '/'; got {name[:100]!r}")
        if root not in (folder := Path(given.url[:4096]).resolve()).parents:
            raise Forbidden(f"a model must lie inside {root}; got {given.url[:200]!r}")
        if name in self._changing or name in self._sources.server.endpoints:
            raise Conflict(f"the model {name!r} is already loaded")
        if not folder.exists():
            raise NotFound(f"there is no folder {given.url[:200]!r}")
        self._changing.add(name)
        try:
            await self._sources.load(
                CompileOrder(name, self._options.changed(source=str(folder))), is_archive=True
            )
        except SetupError as error:
            is_memory = any(sign in str(error) for sign in _SIGNS_OF_NO_MEMORY)
            raise (_OutOfMemory if is_memory else SetupError)(str(error)) from None
        finally:
            self._changing.discard(name)
        self._urls[name] = given.url
        return json_result(self._entry(name))

    def _entry(self, name: str) -> dict[str, str]:
        if name not in self._urls or name not in self._sources.server.endpoints:
            raise NotFound(f"the model {name[:100]!r} is not loaded")
        return {"modelName": name, "modelUrl": self._urls[name]}

    async def list(self, call: HttpCall) -> Result:
        after = call.parameters.get("next_page_token", "")
        names = sorted(name for name in self._urls if name > after and name in self._sources.server.endpoints)
        more = {"nextPageToken": names[_PAGE - 1]} if len(names) > _PAGE else {}
        return json_result({"models": list(map(self._entry, names[:_PAGE])), **more})

    async def describe(self, call: HttpCall) -> Result:
        return json_result(self._entry(call.parts["name"]))

    async def unload(self, call: HttpCall) -> Result:
        entry = self._entry(name := call.parts["name"])
        del self._urls[name]
        await self._sources.unload(name)
        self._sources.orders.pop(name, None)
        return json_result(entry)

    async def invoke(self, call: HttpCall) -> Result:
        self._sources.server.check_scope(call.parts["name"])
        endpoint = self._sources.server.endpoints[self._entry(call.parts["name"])["modelName"]]
        return await self._invocations.answer(call, endpoint, call.headers)
