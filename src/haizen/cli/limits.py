"""The flags of `haizen serve` that bound its requests and its workers."""

import argparse
import math

from haizen.cli.options import add_worker_arguments, number
from haizen.core.errors import SetupError
from haizen.core.settings import MB, Limits, Scaling
from haizen.host.log import log


def add_limit_arguments(parser: argparse.ArgumentParser) -> None:
    workers = add_worker_arguments(parser)
    workers.add_argument(
        "--idle-timeout",
        type=number(float, 0.1),
        default=Scaling.idle_seconds,
        metavar="N",
        help="seconds until an idle worker above the minimum is ended (default: %(default)g)",
    )
    limits, defaults = parser.add_argument_group("limits"), Limits()
    for flag, kind, default, meaning in (
        ("--max-body-mb", number(float, 0.001, 2000), defaults.body_bytes // MB, "largest request body"),
        ("--max-queue", number(int, 1), defaults.queue_requests, "requests that may wait, for each model"),
        ("--max-queue-mb", number(float, 0.001), defaults.queue_bytes // MB, "their bodies' total size"),
        ("--timeout", number(float, 0.001, 1e6), defaults.timeout, "seconds until a request gets a 504"),
    ):
        limits.add_argument(
            flag, type=kind, default=default, metavar="N", help=f"{meaning} (default: {default:g})"
        )
    limits.add_argument(
        "--hang-timeout",
        type=number(float, 0.1),
        default=0,
        metavar="N",
        help=f"seconds until a stuck worker is replaced (default: {defaults.hang_timeout:g}, "
        "or --timeout for your own code if that is longer)",
    )
    shedding = limits.add_mutually_exclusive_group()
    shedding.add_argument(
        "--no-load-shedding",
        action="store_true",
        help="queue a request even if it is not expected to be answered in time",
    )
    shedding.add_argument(
        "--max-wait",
        type=number(float, 0.001, 1e6),
        metavar="N",
        help="refuse a request that would wait more seconds in its queue (default: its own time-out)",
    )
    limits.add_argument(
        "--memory-budget-mb",
        type=number(float, 1, 1e9),
        metavar="N",
        help="for all models' workers together; models load on demand, and the idlest are unloaded",
    )


def _memory_budget(arguments: argparse.Namespace) -> int | None:
    return int(arguments.memory_budget_mb * MB) if arguments.memory_budget_mb and not arguments.ray else None


def limits_of(arguments: argparse.Namespace) -> Limits:
    if arguments.memory_budget_mb and arguments.ray:
        log.warning("--memory-budget-mb is for this machine's workers, so it does nothing with --ray")
    return Limits(
        body_bytes=int(arguments.max_body_mb * MB),
        queue_requests=arguments.max_queue,
        queue_bytes=int(arguments.max_queue_mb * MB),
        timeout=arguments.timeout,
        hang_timeout=arguments.hang_timeout or Limits.hang_timeout,
        hang_setting="--hang-timeout" if arguments.hang_timeout else "",
        sheds_load=not arguments.no_load_shedding,
        max_wait=arguments.max_wait or math.inf,
        memory_bytes=_memory_budget(arguments),
    )


def scaling_of(arguments: argparse.Namespace) -> Scaling | None:
    least, most = arguments.min_workers, arguments.max_workers
    if least is None and most is None:
        return None
    if least is None:
        least = 0 if _memory_budget(arguments) else 1  # There, a minimum is a pin.
    if most is not None and most < least:
        raise SetupError(f"--max-workers {most} is under --min-workers {least}")
    return Scaling(least, most or max(least, 1), arguments.idle_timeout)
