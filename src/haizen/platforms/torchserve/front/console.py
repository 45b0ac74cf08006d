"""haizen's console and /api/v1/endpoints, on the management port and under TorchServe's tokens."""

import dataclasses
from typing import Any

from haizen.core.errors import BadInput, Forbidden, HaizenError, Unauthorized
from haizen.core.messages import error_result, header
from haizen.core.specs import NewVersion
from haizen.platforms.torchserve.errors import Refusal
from haizen.platforms.torchserve.front.management import Management, RegisterCall
from haizen.platforms.torchserve.front.tokens import Kind, Tokens
from haizen.protocols.native.front.endpoints_api import EndpointsApi, api_routes, read_with_force
from haizen.protocols.native.front.routes import native_routes
from haizen.server.console.data import Managed
from haizen.server.control import changes
from haizen.server.control.rollouts import Rollouts
from haizen.server.control.views import endpoint_view
from haizen.server.transport.calls import HttpCall
from haizen.server.transport.http.exchange import Exchange
from haizen.server.transport.routing import Route

_SETTINGS_OF_A_REGISTRATION = ("source", "min_workers")


def with_the_console(
    routes: list[Route], rollouts: Rollouts, management: Management, tokens: Tokens | None, takes_models: bool
) -> list[Route]:
    """Adds the console's routes to TorchServe's. Only a browser gets the page at /; others get an error."""
    records, server = rollouts.records, rollouts.records.server

    async def deploy(call: HttpCall) -> Any:
        name, (requested, _) = call.parts["name"], await read_with_force(call, NewVersion)
        number = await server.to_its_end(_deploy(rollouts, management, name, requested))
        return endpoint_view(records, name) | {"deployed": number}

    async def undeploy(call: HttpCall) -> Any:
        reply = await common[undeploying](call)
        management.forget_failure(call.parts["name"])
        return reply

    async def refuse(call: HttpCall) -> Any:
        raise Forbidden("adding or removing a model needs --enable-model-api")

    async def to_its_end(change: Any) -> Any:
        return await server.to_its_end(change())

    common = EndpointsApi(rollouts, to_its_end).table()
    deploying, undeploying = ("POST", "endpoints/{name}/versions"), ("DELETE", "endpoints/{name}")
    table = common | {deploying: deploy, undeploying: undeploy}
    if not takes_models:
        table |= {key: refuse for key in table if key == deploying or key[0] == "DELETE"}
    managed = Managed(records, lambda: tokens is not None, has_jobs=False, manages_without_a_key=not tokens)
    added = {
        (each.method, each.path): each
        for each in (*native_routes(server, managed), *api_routes(server, table))
    }
    page, root = added.pop(("GET", "/")), next(each for each in routes if each.path == "/")

    async def page_or_root(exchange: Exchange) -> None:
        await (page if b"text/html" in header(exchange.headers, b"accept") else root).handler(exchange)

    guarded = [_under_the_token(each, tokens) for each in added.values()]
    return [Route("GET", "/", page_or_root), *guarded, *routes]


def _under_the_token(route: Route, tokens: Tokens | None) -> Route:
    if not tokens or (route.path.startswith("/console/") and route.need == "nothing"):
        return route
    # TorchServe's management key cannot predict, so it must not gain that here.
    kind: Kind = "inference" if route.path.startswith("/predict") else "management"

    async def handler(exchange: Exchange) -> None:
        try:
            tokens.check(kind, header(exchange.headers, b"authorization"))
        except Refusal:
            needed = f"this call needs the {kind} key of key_file.json, as 'Authorization: Bearer KEY'"
            exchange.reply(error_result(Unauthorized(needed)))
        else:
            await route.handler(exchange)

    return dataclasses.replace(route, handler=handler)


async def _deploy(rollouts: Rollouts, management: Management, name: str, requested: NewVersion) -> int:
    """Deploys by registering the model, so that TorchServe's snapshots can restore it."""
    if others := [
        *requested.without(_SETTINGS_OF_A_REGISTRATION).given(),
        *["alias"] * bool(requested.alias),
    ]:
        raise BadInput(f"an archive has its own settings under `haizen torchserve`; leave out {others[0]}")
    workers = 1 if requested.min_workers is None else requested.min_workers
    try:
        model = await management.registered(RegisterCall(requested.source, name, initial_workers=workers))
    except Refusal as error:
        raise BadInput(str(error)) from None
    try:
        await rollouts.change(
            name, lambda record: changes.placed(record, model.number, requested, requested.sticky)
        )
    except HaizenError:
        await management.registry.remove(model)
        raise
    return model.number
