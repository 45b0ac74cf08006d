"""What `haizen torchserve` runs."""

import functools

from haizen.app.build import build_server
from haizen.core.model_spec import Autotune
from haizen.core.settings import Limits
from haizen.host.gpus import gpu_count
from haizen.host.json_log import json_log
from haizen.host.log import CallingHandler, log, replace_output
from haizen.host.memory import settle_after_loading
from haizen.platforms.torchserve.front.configuration import Configuration
from haizen.platforms.torchserve.front.daemon import Starter
from haizen.platforms.torchserve.front.gate import Gate
from haizen.platforms.torchserve.front.logs import Logs
from haizen.platforms.torchserve.front.management import Management
from haizen.platforms.torchserve.front.metrics import Metrics
from haizen.platforms.torchserve.front.ports import Apis, cors_headers, open_grpc_ports, open_http_ports
from haizen.platforms.torchserve.front.predictions import Predictions
from haizen.platforms.torchserve.front.registry import Registry
from haizen.platforms.torchserve.front.startup import Startup
from haizen.platforms.torchserve.front.tokens import Tokens
from haizen.platforms.torchserve.front.workflows import Workflows
from haizen.server.control.reconciler import Reconciler
from haizen.server.control.records import Records
from haizen.server.control.rollouts import Rollouts
from haizen.server.models.snapshots import Snapshots
from haizen.server.scheduler.config import ServerConfig
from haizen.server.transport.bodies import BodyReader
from haizen.server.transport.front import serve_until_signalled
from haizen.server.transport.http.exchange import Exchange


async def run_service(configuration: Configuration, starter: Starter | None, autotune: Autotune) -> None:
    settings, logs = configuration.settings, Logs(in_the_foreground=starter is None)
    if not json_log():
        replace_output(logs.message)
    for level, message in configuration.problems:
        log.log(level, message)
    metrics = Metrics(settings, logs)
    limits = Limits(body_bytes=settings.max_request_size, timeout=settings.unregister_model_timeout)
    server = build_server(
        ServerConfig(limits, autotune, on_line=logs.model_line, on_report=metrics.on_readings)
    )
    log.addHandler(CallingHandler(server.logs.add_record))
    snapshots = Snapshots(server)
    # The records stay in memory, because TorchServe's configuration snapshots store them.
    records = Records(server, snapshots, Reconciler(server, snapshots))
    gpus = 0 if settings.number_of_gpu == 0 else gpu_count()
    registry = Registry(records, configuration, min(gpus, settings.number_of_gpu or gpus), metrics)
    startup = Startup(registry, configuration)
    tokens = None if settings.disable_token_authorization else Tokens(settings.token_expiration_min)
    bodies = BodyReader(server.limits, "max_request_size")
    gate = Gate(bodies, tokens, cors_headers(settings), functools.partial(_note_reply, logs, metrics))
    apis = Apis(
        settings,
        gate,
        Predictions(server, metrics),
        Management(registry, startup),
        startup,
        metrics,
        Workflows(server, settings),
        Rollouts(records),
    )
    ports = open_http_ports(apis) + open_grpc_ports(apis)

    async def start() -> None:
        await startup.load()
        if starter:
            log.info(f"running in the background; the log is {logs.server.path}")
            logs.has_a_terminal = False
            starter.release(logs.server.path)
        settle_after_loading()
        await metrics.log_the_host()

    def before_stopping() -> None:
        startup.write_snapshot("shutdown")
        registry.close()

    try:
        if tokens:
            tokens.write()
        await serve_until_signalled(server, ports, start(), before_stopping)
        log.info("stopped")
    finally:
        if tokens:
            tokens.remove()


def _note_reply(logs: Logs, metrics: Metrics, exchange: Exchange, status: int, seconds: float) -> None:
    target = exchange.raw_path + (b"?" + exchange.query if exchange.query else b"")
    line = f"{exchange.method} {target.decode('latin-1')} HTTP/{exchange.version}".replace('"', "%22")
    logs.access(":".join(map(str, exchange.line.client or ("unix",))), line, status, seconds)
    metrics.on_reply(status)
