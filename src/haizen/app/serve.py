"""What `haizen serve` runs: listen, start each model, and serve until a signal."""

import asyncio
import functools
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field

from haizen.app.catalog import Catalog
from haizen.app.routes import all_routes, grpc_port
from haizen.artifacts.kinds import PIPELINE, kind_for
from haizen.core.errors import Conflict, SetupError
from haizen.core.model_spec import COMPILING_KEYS, Autotune, CompileOrder, ModelSpec
from haizen.core.settings import Limits, Scaling
from haizen.core.specs import Declaration
from haizen.host.local_servers import announced
from haizen.host.log import CallingHandler, log
from haizen.host.memory import settle_after_loading
from haizen.platforms.sagemaker.front.container import Container
from haizen.platforms.vertex.front.container import VertexContainer
from haizen.protocols.native.front.management import Devices
from haizen.protocols.tfserving.front.config import is_config, read_config
from haizen.protocols.tfserving.front.configured import Configured
from haizen.server.control import rollouts
from haizen.server.control.control import Control
from haizen.server.control.reload import NO_BYTECODE, serve_and_reload
from haizen.server.jobs import manager
from haizen.server.models.declared import declared, has_followed
from haizen.server.scheduler.placement import Cluster
from haizen.server.scheduler.server import Server
from haizen.server.state.base import State
from haizen.server.state.keys import Keys
from haizen.server.state.records import EndpointRecord, JobRecord
from haizen.server.state.sqlite import opened_state
from haizen.server.transport.admission import Admission
from haizen.server.transport.bodies import BodyReader
from haizen.server.transport.front import Port, serve_until_signalled, stopping_on_failure, unless_signalled
from haizen.server.transport.host_guard import Access
from haizen.server.transport.listener import Address, Listener


@dataclass(frozen=True)
class Plan:
    orders: Sequence[CompileOrder]
    limits: Limits
    scaling: Scaling | None  # None leaves the number of workers to each model.
    reload: bool
    container: Container | None = None
    vertex: VertexContainer | None = None
    declared: Mapping[str, Declaration] = field(default_factory=dict)  # By haizen.yaml.
    guards_predictions: bool | None = None  # None leaves it to whether there are keys.
    learning: Autotune = field(default_factory=Autotune)
    devices: Devices | None = None
    state: str | None = field(default=None, repr=False)  # The URL of one that other fronts share.
    imports_the_state: bool = False
    join_a_cluster: Callable[[Server], Awaitable[Cluster]] | None = None


async def run_front(plan: Plan, address: Address, access: Access, grpc: Address | None) -> None:
    async with opened_state(plan.state) as store:
        await _serve(plan, store, address, access, grpc)


async def _control_of(plan: Plan, store: State, catalog: Catalog) -> Control:
    if not store.is_shared:
        return Control(catalog.server, store, Keys(store, plan.guards_predictions), catalog)
    from haizen.server.control.shared import importing
    from haizen.server.control.shared.control import SharedControl
    from haizen.server.state.postgres.keys import keys_of

    if plan.imports_the_state:
        await importing.import_into(store)
    return SharedControl(catalog.server, store, keys_of(store, plan.guards_predictions), catalog)


async def _serve(plan: Plan, store: State, address: Address, access: Access, grpc: Address | None) -> None:
    server = Server(plan.limits)
    server.count_versions()
    server.learning = plan.learning
    log.addHandler(CallingHandler(server.logs.add_record))
    if plan.reload:
        server.worker_environment = NO_BYTECODE
    catalog = Catalog(server, plan.scaling)
    control = await _control_of(plan, store, catalog)
    configs = [order for order in plan.orders if is_config(order.source)]
    if len(configs) > 1:
        raise SetupError(f"give one models.config; got {configs[0].source} and {configs[1].source}")
    orders = [order for order in plan.orders if order not in configs]
    if len(orders) == 1 and not configs and not plan.declared:
        server.main = orders[0].name
    owns_the_state = _claim(plan, store)
    orders = [
        order for order in orders if plan.reload or not (owns_the_state and _has_moved_on(order, store))
    ]
    control.rollouts.awaits_every_one = not plan.orders
    for order in orders:
        catalog.declare(order)
    configured = Configured(catalog, configs[0].spec.only(COMPILING_KEYS) if configs else ModelSpec())
    listed = configured.declare(read_config(configs[0].source)) if configs else []
    if twice := plan.declared.keys() & {order.name for order in (*plan.orders, *listed)}:
        raise SetupError(f"{min(twice)!r} is named both by --config and by the command line")

    restored: Awaitable[None] | None = None
    pipelines = [] if plan.reload else [order for order in orders if kind_for(order) is PIPELINE]
    new_pipelines = {
        name: each for name, each in plan.declared.items() if _has_a_new_pipeline(name, each, store)
    }

    async def load_the_pipelines() -> None:
        for order in pipelines:
            await catalog.load(order)
        if new_pipelines:
            assert restored
            await restored
        for name, declaration in new_pipelines.items():
            await control.rollouts.declare(name, declaration, compare=None)

    async with stopping_on_failure(server):
        if plan.join_a_cluster:  # After `Keys`, which takes the keys out of the environment.
            server.cluster = await plan.join_a_cluster(server)
        # Only loading shows whether a pipeline's steps fit, and one that cannot work must open no port.
        if pipelines or new_pipelines:
            restored = control.take_over() if new_pipelines else None
            if not await unless_signalled(load_the_pipelines()):
                await server.stop()
                return
        routes = all_routes(catalog, control, plan.container, plan.vertex, plan.devices)
        listener = Listener(address, routes, access, Admission(control.keys, BodyReader(server.limits)))
        ports: list[Port] = [listener, *([grpc_port(grpc, catalog, control, configured)] if grpc else [])]
    restored = restored or (control.take_over() if owns_the_state else None)
    server.awaits_its_config = bool(plan.declared)

    def announce(name: str) -> None:
        endpoint = server.endpoints.get(name)
        if endpoint and endpoint.deployment.description:
            path = "/predict" if len(server.endpoints) == 1 or server.main == name else f"/predict/{name}"
            log.info(f"{name} ({endpoint.deployment.description.build}) is ready at {listener.url}{path}")

    async def load(order: CompileOrder) -> None:
        if order not in pipelines:
            await catalog.load(order, is_archive=bool(plan.container and plan.container.names_the_model))
        announce(order.name)

    async def start() -> None:
        if restored:
            await restored
        for name, declaration in plan.declared.items():
            if name not in new_pipelines:
                await control.rollouts.declare(name, declaration, only_if_changed=True, compare=None)
        server.awaits_its_config = False
        for name in list(control.rollouts.records):
            announce(name)
        if not server.endpoints and not plan.container:
            log.info(f"ready at {listener.url}, with no endpoint yet; `haizen deploy` adds one")
        for order in listed if plan.reload else orders + listed:
            await load(order)
        if configs:
            server.in_the_background(configured.watch(configs[0].source))
        if plan.reload:
            await asyncio.gather(
                *(serve_and_reload(order, functools.partial(load, order)) for order in orders)
            )
        settle_after_loading()

    with announced(listener.url, control.keys.local, address.tls[0] if address.tls else None):
        await serve_until_signalled(server, ports, start())


def _claim(plan: Plan, store: State) -> bool:
    """A server with sources of its own takes the stored state only if there is some, and it is free."""
    has_sources = bool(plan.orders or plan.container) and not plan.declared and not store.is_shared
    if (
        has_sources
        and not store.all(rollouts.KIND, EndpointRecord)
        and not store.all(manager.KIND, JobRecord)
    ):
        return False
    try:
        store.claim()
    except Conflict as error:
        if not has_sources:
            raise
        log.warning(error)
    return store.is_claimed


def _has_moved_on(order: CompileOrder, store: State) -> bool:
    """Whether a server with this same source was then changed, which a restart must not undo."""
    spec = order.spec
    record = store.get(rollouts.KIND, order.name, EndpointRecord)
    if not record or not has_followed(record, declared(spec, [spec], store.is_shared)):
        return False
    log.info(f"{order.name} is served as it was last deployed; `haizen undeploy {order.name}` forgets that")
    return True


def _has_a_new_pipeline(name: str, declaration: Declaration, store: State) -> bool:
    specs = [each.alone() for each in (*declaration.versions.values(),) or (declaration,)]
    if not any(spec.source and kind_for(spec.order(name)) is PIPELINE for spec in specs):
        return False
    now = declared(declaration, specs, store.is_shared)
    return not has_followed(store.get(rollouts.KIND, name, EndpointRecord), now)
