"""The command `haizen kubernetes`."""

import argparse
import importlib
import re
from pathlib import Path
from typing import TYPE_CHECKING

from haizen.cli.flags import number
from haizen.core.errors import SetupError

if TYPE_CHECKING:
    from haizen.deploy.kubernetes.workload import Count, Workload


def _memory(text: str) -> str:
    """Refuses sizes that Kubernetes would misread: it takes 512m as half a byte, and 4 as four bytes."""
    found = re.fullmatch(r"([0-9]{1,7}(?:\.[0-9]{1,3})?)([MGT])i?", text)
    if not found or float(found[1]) * 1000 ** "MGT".index(found[2]) < 128:
        raise argparse.ArgumentTypeError(f"expected 128Mi or more, as in 512Mi or 4Gi; got {text!r}")
    return text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s --image IMAGE [FLAG...] [[NAME=]SOURCE...]"
    parser.epilog = "Sources, and any other flags, are for `haizen serve` in the pods."
    parser.set_defaults(passed_on=[])
    add = parser.add_argument
    add(
        "--image", required=True, help="one from `haizen image`; its model is served unless a SOURCE is given"
    )
    add(
        "--kind",
        choices=("deployment", "kserve", "kuberay"),
        default="deployment",
        help="(default: %(default)s)",
    )
    add("--name", help="(default: the only source's, or the image's)")
    add("--namespace", help="(default: kubectl's)")
    add("-o", "--output", metavar="FILE", help="(default: standard output)")

    add, count = parser.add_argument_group("size").add_argument, number(int, 1, 10_000)
    add("--replicas", type=count, default=2, metavar="N", help="the fewest servers (default: 2)")
    add("--max-replicas", type=count, metavar="N", help="the most (default: four times that)")
    add("--nodes", type=number(int, 0, 10_000), metavar="N", help="the fewest Ray workers' pods (default: 2)")
    add("--max-nodes", type=count, metavar="N", help="the most (default: the same)")
    add("--cpus", type=count, default=2, metavar="N", help="for each pod that runs models (default: 2)")
    add("--memory", type=_memory, default="4Gi", metavar="SIZE", help="likewise (default: 4Gi)")
    add("--gpus", type=number(int, 0, 64), default=0, metavar="N", help="likewise (default: 0)")
    add(
        "--startup-seconds",
        type=number(int, 1, 1e6),
        default=1800,
        metavar="N",
        help="to download and compile, before a pod is restarted (default: 1800)",
    )

    add = parser.add_argument_group("secrets").add_argument
    add("--secret", metavar="NAME", help="the Secret with HAIZEN_API_KEY and the like (default: the name)")
    add(
        "--shared-state",
        action="store_true",
        help="use the PostgreSQL database in that Secret's HAIZEN_STATE",
    )
    add("--env-from", action="append", default=[], metavar="SECRET", help="more variables, such as HF_TOKEN")
    add("--tls-secret", metavar="NAME", help="answer TLS, with this Secret's certificate")
    add("--service-account", metavar="NAME", help="for its pull secrets or its cloud identity")


def run(arguments: argparse.Namespace) -> int:
    from haizen.deploy.kubernetes.writing import as_yaml, secret_keys_in
    from haizen.host.files import new_file
    from haizen.host.log import log

    workload = _workload(arguments)
    manifests = importlib.import_module(f"haizen.deploy.kubernetes.{arguments.kind}").manifests(workload)
    if arguments.output in (None, "-"):
        print(as_yaml(manifests), end="")
    else:
        try:
            with new_file(Path(arguments.output).expanduser().absolute()) as partial:
                partial.write_text(as_yaml(manifests))
        except (OSError, ValueError) as error:
            raise SetupError(
                f"cannot write {arguments.output}: {getattr(error, 'strerror', error)}"
            ) from None
        log.info(f"wrote {arguments.output}")
    if keys := sorted(set(secret_keys_in(manifests))):
        log.info(f"the pods need the Secret {workload.secret}, with {', '.join(keys)}")
    if workload.serving.needs_keys and not workload.shares_state:
        log.info("clients need that key, which also manages; --shared-state allows keys that only predict")
    return 0


def _workload(arguments: argparse.Namespace) -> "Workload":
    from haizen.cli.pod_arguments import read_serving
    from haizen.deploy.kubernetes.workload import Size, Workload, last_part_of, name_like

    if arguments.kind != "kuberay" and (arguments.nodes is not None or arguments.max_nodes):
        raise SetupError("--nodes and --max-nodes are settings of --kind kuberay")
    serving, names = read_serving(arguments.passed_on, type(arguments.parser))
    name = arguments.name
    if name is None:
        name = name_like(names[0] if len(names) == 1 else last_part_of(arguments.image))
    nodes = 2 if arguments.nodes is None else arguments.nodes
    return Workload(
        name,
        arguments.namespace,
        arguments.image,
        serving,
        Size(arguments.cpus, arguments.memory, arguments.gpus),
        replicas=_count("replicas", arguments.replicas, arguments.max_replicas or 4 * arguments.replicas),
        nodes=_count("nodes", nodes, arguments.max_nodes or max(nodes, 1)),
        startup_seconds=arguments.startup_seconds,
        secret=name if arguments.secret is None else arguments.secret,
        shares_state=arguments.shared_state,
        env_from=tuple(arguments.env_from),
        tls_secret=arguments.tls_secret,
        service_account=arguments.service_account,
    )


def _count(flag: str, least: int, most: int) -> "Count":
    from haizen.deploy.kubernetes.workload import Count

    if most < least:
        raise SetupError(f"--max-{flag} {most} is under --{flag} {least}")
    return Count(least, most)
