"""haizen's own routes."""

from collections.abc import Callable

from haizen.core.errors import Forbidden
from haizen.core.messages import Result, error_result, json_result
from haizen.protocols.native.front.docs_page import docs_page
from haizen.protocols.native.front.openapi import openapi
from haizen.protocols.native.front.predict import Predict
from haizen.server.console.data import Managed, data_routes
from haizen.server.console.files import file_routes
from haizen.server.scheduler.server import Server
from haizen.server.state.keys import SCOPE, Need
from haizen.server.telemetry import metrics
from haizen.server.transport.http.exchange import Exchange
from haizen.server.transport.routing import Route


def native_routes(server: Server, managed: Managed | None = None) -> list[Route]:
    """Without `managed`, as on an edge device, the console offers no management."""
    predict = Predict(server)
    return [
        Route("POST", "/predict", predict),
        Route("POST", "/predict/{name}", predict),
        _get("/health/live", lambda: json_result({"status": "live"}), "nothing"),
        _get("/health/ready", lambda: _readiness(server), "nothing"),
        _get("/metrics", lambda: _metrics(server)),
        _get("/openapi.json", lambda: json_result(openapi(server))),
        _get("/docs", lambda: docs_page(openapi(server))),
        *file_routes(),
        *data_routes(server, managed),
    ]


def _get(path: str, answer: Callable[[], Result], need: Need = "predict") -> Route:
    async def handler(exchange: Exchange) -> None:
        exchange.reply(answer())

    return Route("GET", path, handler, need)


def _metrics(server: Server) -> Result:
    if SCOPE.get() is not None:
        return error_result(Forbidden("the metrics cover every endpoint, and this key is for only some"))
    return Result(200, [(b"content-type", metrics.CONTENT_TYPE)], server.metrics.render())


def _readiness(server: Server) -> Result:
    """Reports readiness. It names only the models that the caller may see, so none without a needed key."""
    visible = server.visible()
    states = {name: endpoint.deployment.state for name, endpoint in visible.items()}
    if server.is_ready():
        return json_result({"status": "ready", "models": states})
    waiting = "; ".join(
        f"{name} is {states[name]}" for name, each in visible.items() if each.holds_up_readiness
    )
    error = {"code": "not_ready", "message": waiting or "a model is not ready"}
    return json_result({"error": error, "models": states}, 503)
