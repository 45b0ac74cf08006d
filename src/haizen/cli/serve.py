"""The command `haizen serve`."""

import argparse
import dataclasses
import functools
from pathlib import Path
from typing import TYPE_CHECKING

from haizen.cli.autotune import autotune_for_a_server
from haizen.cli.flags import number
from haizen.cli.fleet import devices_of
from haizen.cli.limits import add_limit_arguments, limits_of, scaling_of
from haizen.cli.observing import add_observing_arguments, start_observing
from haizen.cli.options import (
    SOURCE_HELP,
    add_compile_arguments,
    add_ray_argument,
    add_run_arguments,
    compile_orders,
)
from haizen.cli.state import add_state_argument, check_that_it_has_not_moved, state_of
from haizen.core.errors import SetupError
from haizen.core.model_spec import COMPILING_KEYS, CompileOrder

if TYPE_CHECKING:
    from haizen.app.serve import Plan


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "sources",
        nargs="*",
        metavar="[NAME=]SOURCE",
        help=f"FILE.py[:NAME], {SOURCE_HELP} (default: the stored endpoints, or a container's model)",
    )
    add = parser.add_argument_group("what to serve").add_argument
    add("--config", metavar="haizen.yaml", help="a file that declares endpoints")
    add("--reload", action="store_true", help="start a model again when its files change")
    add("--container", action="store_true", help="meet SageMaker's and Vertex AI's contracts")

    add = parser.add_argument_group("listening").add_argument
    add("--host", help="the address to listen on (default: 127.0.0.1)")
    add("--port", type=number(int, 0, 65535), help="the port for HTTP (default: 8080)")
    add("--grpc-port", type=number(int, 1, 65535), metavar="PORT", help="also answer gRPC, on this port")

    add = parser.add_argument_group("access").add_argument
    add("--allow-host", action="append", default=[], metavar="NAME", help="a host name that clients may use")
    add(
        "--allow-origin",
        action="append",
        default=[],
        metavar="ORIGIN",
        help="an origin whose web pages may make predictions, or '*' for any (CORS; default: none)",
    )
    add("--tls-cert", metavar="FILE", help="answer TLS on every port, with this certificate in PEM")
    add("--tls-key", metavar="FILE", help="the certificate's private key, in PEM")
    add(
        "--require-keys",
        action=argparse.BooleanOptionalAction,
        help="whether predictions need a key (default: once one has been created)",
    )

    group = parser.add_argument_group("several machines")
    add_state_argument(group, "share endpoints, keys and jobs with other fronts, in")
    group.add_argument(
        "--import-state", action="store_true", help="first copy this machine's state there, if that is empty"
    )
    add_ray_argument(group, "run the workers on")
    group.add_argument(
        "--fleet", type=Path, metavar="GROUP.yaml", help="show this fleet's devices in the console"
    )

    add_compile_arguments(parser)
    add_run_arguments(parser, with_a_timeout=False)
    add_observing_arguments(parser)
    add_limit_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    import uvloop

    from haizen.app.serve import Plan, run_front
    from haizen.client.config import read_declarations
    from haizen.deploy.ray.placement import join_ray
    from haizen.server.transport.cors import as_browsers_send_it
    from haizen.server.transport.host_guard import Access
    from haizen.server.transport.listener import Address

    if bool(arguments.tls_cert) != bool(arguments.tls_key):
        raise SetupError("--tls-cert and --tls-key go together")
    if arguments.command and len(arguments.sources) != 1:
        raise SetupError("--command needs one SOURCE, which is the program's folder")
    if arguments.import_state and not state_of(arguments):
        raise SetupError("--import-state needs --state, the database to copy this machine's state to")
    access = Access(arguments.allow_host, [*map(as_browsers_send_it, arguments.allow_origin)], adds_cors=True)
    check_that_it_has_not_moved(arguments)
    plan = Plan(
        compile_orders(arguments.sources, arguments) if arguments.sources else [],
        limits_of(arguments),
        scaling_of(arguments),
        arguments.reload,
        declared=read_declarations(arguments.config) if arguments.config else {},
        guards_predictions=arguments.require_keys,
        state=state_of(arguments),
        imports_the_state=arguments.import_state,
        autotune=autotune_for_a_server(arguments),
        devices=devices_of(arguments.fleet) if arguments.fleet else None,
        join_a_cluster=functools.partial(join_ray, arguments.ray) if arguments.ray else None,
    )
    plan = _in_a_container(plan, arguments)
    container = plan.vertex or plan.container
    host, port = ("0.0.0.0", container.port) if container else _usual_address(plan)
    host = host if arguments.host is None else arguments.host
    port = port if arguments.port is None else arguments.port
    tls = (arguments.tls_cert, arguments.tls_key) if arguments.tls_cert else None
    grpc = Address(host, arguments.grpc_port, tls, "--grpc-port") if arguments.grpc_port else None
    start_observing(arguments)
    uvloop.run(run_front(plan, Address(host, port, tls), access, grpc))
    return 0


def _usual_address(plan: "Plan") -> tuple[str, int]:
    """Returns the default host and port. A Konduit file that is the only source may name its own."""
    from haizen.platforms.konduit.config import serving_of

    if len(plan.orders) == 1 and (serving := serving_of(plan.orders[0].source)):
        return serving.listen_host, 8080 if serving.http_port is None else serving.http_port
    return "127.0.0.1", 8080


def _in_a_container(plan: "Plan", arguments: argparse.Namespace) -> "Plan":
    """Returns the plan with the settings of a SageMaker or Vertex AI container, if this runs in one."""
    from haizen.platforms.sagemaker.front.container import container_with_its_own_model, find_container
    from haizen.platforms.vertex.front.container import find_vertex_container, model_in_the_environment

    plan = dataclasses.replace(plan, vertex=find_vertex_container())
    if plan.orders or plan.declared:
        return dataclasses.replace(
            plan, container=container_with_its_own_model() if arguments.container else None
        )
    (template,) = compile_orders(["model=."], arguments)
    if plan.vertex:
        spec = model_in_the_environment()
        if not spec.source:
            raise SetupError("give a SOURCE; the AIP_ variables are set, and AIP_STORAGE_URI names no model")
        # A Custom Prediction Routine runs as its variables say, so only the compiling flags apply to it.
        flags = template.spec.only(COMPILING_KEYS) if spec.env else template.spec
        return dataclasses.replace(plan, orders=[CompileOrder(template.name, flags.changed(**spec.given()))])
    if not (container := find_container()):
        if arguments.container:
            raise SetupError("give a SOURCE; there is neither /opt/ml/model nor AIP_STORAGE_URI")
        return plan
    orders = [template.changed(source=str(container.model))] if container.model else []
    return dataclasses.replace(
        plan,
        orders=orders,
        container=dataclasses.replace(container, options=template.spec.only(COMPILING_KEYS)),
    )
