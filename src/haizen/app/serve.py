"""What `haizen serve` runs: listen, start each model, and serve until a signal."""

import asyncio
import functools
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field

from haizen.app.build import build_server
from haizen.app.contents import contents_of
from haizen.app.routes import all_routes, grpc_port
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
from haizen.server.control import records
from haizen.server.control.control import Control
from haizen.server.control.sources.reload import serve_and_reload
from haizen.server.control.sources.sources import Sources
from haizen.server.jobs import manager
from haizen.server.scheduler.config import ServerConfig
from haizen.server.scheduler.server import Placement
from haizen.server.state.base import State
from haizen.server.state.keys import Keys
from haizen.server.state.opening import opened_state
from haizen.server.state.records import EndpointRecord, JobRecord
from haizen.server.transport.admission import Admission
from haizen.server.transport.bodies import BodyReader
from haizen.server.transport.front import Port, serve_until_signalled, stopping_on_failure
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
    # The endpoints that haizen.yaml declares.
    declared: Mapping[str, Declaration] = field(default_factory=dict)
    guards_predictions: bool | None = None  # None means that predictions need a key once a key exists.
    autotune: Autotune = field(default_factory=Autotune)
    devices: Devices | None = None
    state: str | None = field(default=None, repr=False)  # The URL of a database that several fronts share.
    imports_the_state: bool = False
    join_a_cluster: Callable[[], Awaitable[Placement]] | None = None


async def run_front(plan: Plan, address: Address, access: Access, grpc: Address | None) -> None:
    async with opened_state(plan.state) as store:
        await _serve(plan, store, address, access, grpc)


async def _keys_in(store: State, plan: Plan) -> Keys:
    if not store.is_shared:
        return Keys(store, plan.guards_predictions)
    from haizen.server.control.shared import importing
    from haizen.server.state.postgres.keys import keys_of

    if plan.imports_the_state:
        await importing.import_into(store)
    return keys_of(store, plan.guards_predictions)


def _control_for(store: State) -> type[Control]:
    if not store.is_shared:
        return Control
    from haizen.server.control.shared.control import SharedControl

    return SharedControl


async def _serve(plan: Plan, store: State, address: Address, access: Access, grpc: Address | None) -> None:
    # This removes the keys from the environment, so it must happen before any child process starts.
    keys = await _keys_in(store, plan)
    configs = [order for order in plan.orders if is_config(order.source)]
    if len(configs) > 1:
        raise SetupError(f"give one models.config; got {configs[0].source} and {configs[1].source}")
    orders = [order for order in plan.orders if order not in configs]
    main = orders[0].name if len(plan.orders) == len(orders) == 1 and not plan.declared else None
    owns_the_state = _claim(plan, store)
    server = build_server(
        ServerConfig(plan.limits, plan.autotune, names_versions=True, main=main),
        await plan.join_a_cluster() if plan.join_a_cluster else None,
    )
    log.addHandler(CallingHandler(server.logs.add_record))
    async with stopping_on_failure(server):
        control = _control_for(store)(server, store, keys, plan.scaling)
        sources = Sources(control.rollouts, functools.partial(contents_of, server))
        for order in orders:
            sources.declare(order, may_resume=not plan.reload)
        configured = Configured(sources, configs[0].spec.only(COMPILING_KEYS) if configs else ModelSpec())
        listed = configured.declare(read_config(configs[0].source), not plan.reload) if configs else []
        if twice := plan.declared.keys() & {order.name for order in (*plan.orders, *listed)}:
            raise SetupError(f"{min(twice)!r} is named both by --config and by the command line")
        routes = all_routes(sources, control, plan.container, plan.vertex, plan.devices)
        listener = Listener(address, routes, access, Admission(keys, BodyReader(server.limits)))
        ports: list[Port] = [listener, *([grpc_port(grpc, sources, control, configured)] if grpc else [])]
        # A server that was given sources is ready without waiting for the stored endpoints that it was not
        # given.
        essential = {*sources.orders, *plan.declared} if plan.orders else None
        restored = control.take_over(essential) if owns_the_state else None
    server.awaits_its_config = bool(plan.declared)

    def announce(name: str) -> None:
        endpoint = server.endpoints.get(name)
        if endpoint and endpoint.deployment.description:
            path = "/predict" if len(server.endpoints) == 1 or server.main == name else f"/predict/{name}"
            log.info(f"{name} ({endpoint.deployment.description.build}) is ready at {listener.url}{path}")

    async def load(order: CompileOrder) -> None:
        await sources.load(order, is_archive=bool(plan.container and plan.container.names_the_model))
        announce(order.name)

    async def start() -> None:
        if restored:
            await restored
        for name, declaration in plan.declared.items():
            await control.rollouts.declare(name, declaration, only_if_changed=True, compare=None)
        server.awaits_its_config = False
        for name in [each for each in control.records.current if each not in sources.orders]:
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

    with announced(listener.url, keys.local, address.tls[0] if address.tls else None):
        await serve_until_signalled(server, ports, start())


def _claim(plan: Plan, store: State) -> bool:
    """Claims the stored state if this server should manage it, and returns whether it did.

    A server that was given sources claims the state only if the state holds an endpoint or a job and no other
    server has claimed it.
    """
    has_sources = bool(plan.orders or plan.container) and not plan.declared and not store.is_shared
    if has_sources and not store.all(records.KIND, EndpointRecord) and not store.all(manager.KIND, JobRecord):
        return False
    try:
        store.claim()
    except Conflict as error:
        if not has_sources:
            raise
        log.warning(error)
    return store.is_claimed
