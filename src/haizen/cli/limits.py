"""The flags of `haizen serve` that bound its requests and its workers."""

import argparse
import math
from typing import Annotated

from msgspec import Meta, Struct

from haizen.cli.flags import add_flag, group_named
from haizen.cli.options import add_worker_arguments
from haizen.core.errors import SetupError
from haizen.core.model_spec import WORKERS
from haizen.core.setting_fields import setting, settings_in
from haizen.core.settings import MB, Limits, Scaling
from haizen.host.log import log

_LIMITS = "limits"
_Seconds = Annotated[float, Meta(ge=0.001, le=1e6)]


def _limit(help: str, default_text: str = "") -> Meta:
    return setting(help, _LIMITS, "N", default_text=default_text)


class _LimitFlags(Struct):
    """The limits in the units that people give. Their defaults are those of `Limits`."""

    idle_timeout: Annotated[
        float, Meta(ge=0.1), setting("seconds until an idle worker above the minimum is ended", WORKERS, "N")
    ] = Scaling.idle_seconds
    max_body_mb: Annotated[float, Meta(ge=0.001, le=2000), _limit("the largest request body")] = (
        Limits.body_bytes / MB
    )
    max_queue: Annotated[int, Meta(ge=1), _limit("requests that may wait, for each model")] = (
        Limits.queue_requests
    )
    max_queue_mb: Annotated[float, Meta(ge=0.001), _limit("the total size of their bodies")] = (
        Limits.queue_bytes / MB
    )
    timeout: Annotated[_Seconds, _limit("seconds until a request gets a 504")] = Limits.timeout
    hang_timeout: Annotated[
        float,
        Meta(ge=0.1),
        _limit(
            "seconds until a stuck worker is replaced",
            f"{Limits.hang_timeout:g}, or --timeout for your own code if that is longer",
        ),
    ] = 0
    no_load_shedding: Annotated[
        bool, _limit("queue a request even if it is not expected to be answered in time")
    ] = False
    max_wait: Annotated[
        _Seconds | None,
        _limit("refuse a request that would wait more seconds in its queue", "its own time-out"),
    ] = None
    memory_budget_mb: Annotated[
        Annotated[float, Meta(ge=1, le=1e9)] | None,
        _limit("for all models' workers together; models load on demand, and the idlest are unloaded"),
    ] = None


LIMIT_SETTINGS = settings_in(_LimitFlags)


def add_limit_arguments(parser: argparse.ArgumentParser) -> None:
    add_worker_arguments(parser)
    shedding = group_named(parser, _LIMITS).add_mutually_exclusive_group()
    for key, each in LIMIT_SETTINGS.items():
        add_flag(
            shedding if key in ("no_load_shedding", "max_wait") else group_named(parser, each.group), each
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
        # Under a memory budget, a minimum above 0 would pin the model in memory.
        least = 0 if _memory_budget(arguments) else 1
    if most is not None and most < least:
        raise SetupError(f"--max-workers {most} is under --min-workers {least}")
    return Scaling(least, most or max(least, 1), arguments.idle_timeout)
