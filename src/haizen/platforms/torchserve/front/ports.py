"""The three HTTP ports and the two gRPC ones, as the settings place them."""

from dataclasses import dataclass
from urllib.parse import urlsplit

from haizen.core.errors import MissingExtra, SetupError
from haizen.core.messages import Headers, Result
from haizen.host.log import log
from haizen.platforms.torchserve.front.configuration import split_list
from haizen.platforms.torchserve.front.console import with_the_console
from haizen.platforms.torchserve.front.gate import Gate, Visit
from haizen.platforms.torchserve.front.inference import Inference
from haizen.platforms.torchserve.front.management import Management
from haizen.platforms.torchserve.front.management_http import ManagementRoutes, rotation
from haizen.platforms.torchserve.front.metrics import Metrics
from haizen.platforms.torchserve.front.predictions import Predictions
from haizen.platforms.torchserve.front.settings import Settings
from haizen.platforms.torchserve.front.startup import Startup
from haizen.platforms.torchserve.front.tokens import Kind
from haizen.platforms.torchserve.front.workflows import Workflows
from haizen.server.control.rollouts import Rollouts
from haizen.server.telemetry.metrics import CONTENT_TYPE
from haizen.server.transport.front import Port
from haizen.server.transport.grpc.extra import require_grpc
from haizen.server.transport.host_guard import Access
from haizen.server.transport.listener import Address, Listener
from haizen.server.transport.routing import Route


@dataclass(frozen=True)
class Apis:
    settings: Settings
    gate: Gate
    predictions: Predictions
    management: Management
    startup: Startup
    metrics: Metrics
    workflows: Workflows
    rollouts: Rollouts


def cors_headers(settings: Settings) -> Headers:
    names = ("origin", "methods", "headers")
    values = (settings.cors_allowed_origin, settings.cors_allowed_methods, settings.cors_allowed_headers)
    pairs = zip(names, (" ".join(value.split()) for value in values), strict=True)
    return [(f"access-control-allow-{name}".encode(), value.encode()) for name, value in pairs if value]


def open_http_ports(apis: Apis) -> list[Port]:
    settings, gate = apis.settings, apis.gate
    inference = Inference(
        apis.predictions, apis.startup.is_healthy, apis.startup.sole_model, apis.workflows.deployment
    )
    management = ManagementRoutes(apis.management, apis.workflows, settings.enable_model_api)
    inferring = [
        gate.route(path, "inference", answer)
        for path, answer in (inference.shared_paths() | inference.own_paths()).items()
    ]
    managing = [gate.route(path, "management", answer) for path, answer in management.paths().items()]
    managing += [gate.route("/token", "API", rotation(gate.tokens))] if gate.tokens else []

    async def scrape(visit: Visit) -> Result:
        names = [value for key, value in visit.query() if key == "name[]"]
        return Result(200, [(b"content-type", CONTENT_TYPE)], apis.metrics.scrape(names))

    async def scrape_our_own(visit: Visit) -> Result:
        return Result(200, [(b"content-type", CONTENT_TYPE)], apis.predictions.server.metrics.render())

    tables: dict[str, tuple[list[Route], Kind | None]] = {"inference": (inferring, "inference")}
    if _address(settings, "management").place == _address(settings, "inference").place:
        # The first pattern that fits wins: /models/N/invoke, then /models/N/V, then /N/V/predict.
        loose = [route for route in inferring if route.path.startswith("/{")]
        firm = [route for route in inferring if route not in loose]
        own = [route for route in managing if route.path not in {each.path for each in firm}]
        tables["inference"] = (firm + own + loose, "inference")
    else:
        tables["management"] = (managing, "management")
    managed_at = "management" if "management" in tables else "inference"
    if settings.enable_metrics_api:
        scrapes = {"/metrics": scrape, "/metrics/haizen": scrape_our_own}
        tables["metrics"] = ([gate.route(path, None, answer) for path, answer in scrapes.items()], None)

    hosts, origins = split_list(settings.haizen_allowed_hosts), split_list(settings.cors_allowed_origin)
    access = Access(hosts, origins, "haizen_allowed_hosts")
    ports: list[Port] = []
    for name, (routes, key) in tables.items():
        if name == managed_at:
            routes = with_the_console(
                routes, apis.rollouts, apis.management, gate.tokens, settings.enable_model_api
            )
        guard = None if gate.tokens and key else access
        listener = Listener(_address(settings, name), [*routes, gate.the_rest(key)], guard)
        log.info(f"the {name} API is at {listener.url}")
        ports.append(listener)
    return ports


def open_grpc_ports(apis: Apis) -> list[Port]:
    try:
        require_grpc("gRPC")
    except MissingExtra as error:
        log.warning(f"the gRPC ports stay closed: {error}")
        return []
    from haizen.platforms.torchserve.front.grpc_api import GrpcInference, GrpcManagement
    from haizen.server.transport.grpc.port import GrpcPort

    settings, tokens = apis.settings, apis.gate.tokens
    services = {
        "inference": GrpcInference(apis.predictions, apis.startup.is_healthy, tokens).service(),
        "management": GrpcManagement(apis.management, settings.enable_model_api, tokens).service(),
    }
    tls = _tls(settings, "enable_grpc_ssl") if settings.enable_grpc_ssl else None
    ports: list[Port] = []
    for name, service in services.items():
        host, port = (getattr(settings, f"grpc_{name}_{part}") for part in ("address", "port"))
        where = Address(host, port, tls, f"grpc_{name}_port")
        ports.append(GrpcPort(where, [service], settings.max_request_size))
    return ports


def _address(settings: Settings, name: str) -> Address:
    key = f"{name}_address"
    text: str = getattr(settings, key)
    if text.startswith("unix:"):
        return Address(text.removeprefix("unix:"), None, None, key)
    try:
        parts = urlsplit(text if "://" in text else f"http://{text}")
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port is None:
            raise ValueError
    except ValueError:
        raise SetupError(
            f"{key} must be like http://HOST:PORT, https://HOST:PORT or unix:PATH; got {text!r}"
        ) from None
    return Address(parts.hostname, parts.port, _tls(settings, key) if parts.scheme == "https" else None, key)


def _tls(settings: Settings, key: str) -> tuple[str, str]:
    if not settings.certificate_file or not settings.private_key_file:
        raise SetupError(f"{key} needs certificate_file and private_key_file, in PEM; a keystore is not read")
    return settings.certificate_file, settings.private_key_file
