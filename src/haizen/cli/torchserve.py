"""The command `haizen torchserve`."""

import argparse

from haizen.cli.autotune import add_autotune_arguments, autotune_for_a_server
from haizen.cli.observing import add_observing_arguments, start_observing


def add_arguments(parser: argparse.ArgumentParser) -> None:
    action = parser.add_mutually_exclusive_group()
    action.add_argument("--start", action="store_true", help="start in the background (the default)")
    action.add_argument("--stop", action="store_true", help="finish the requests in flight, and stop")
    action.add_argument(
        "-v", "--version", action="store_true", help="print the version that it stands in for"
    )
    add = parser.add_argument
    add("--foreground", action="store_true", help="stay attached, and print the log")
    add("--ts-config", metavar="FILE", help="(default: the newest snapshot, or ./config.properties)")
    add("--model-store", metavar="FOLDER", help="where the archives are")
    add("--workflow-store", metavar="FOLDER", help="where the workflows' .war files are")
    add("--models", nargs="+", metavar="[NAME=]ARCHIVE", help="models to load at the start, or: all")
    add("--no-config-snapshots", "--ncs", action="store_true", help="neither read nor write snapshots")
    add("--disable-token-auth", "--dt", action="store_true", help="ask for no key")
    add("--enable-model-api", action="store_true", help="let clients register and unregister models")
    for flags in (["--log-config"], ["--cpp-log-config"], ["--plugins-path", "--ppath"]):
        add(*flags, metavar="PATH", help="accepted, and not acted on")
    add_autotune_arguments(parser, with_min_agreement=True)
    add_observing_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    from haizen.core.version import __version__
    from haizen.host.log import log
    from haizen.platforms.torchserve.front import daemon
    from haizen.platforms.torchserve.messages import VERSION

    if arguments.version:
        print(f"TorchServe Version is {VERSION} (haizen {__version__})")
        return 0
    if arguments.stop:
        print("TorchServe has stopped." if daemon.stop() else "TorchServe is not currently running.")
        return 0

    from haizen.platforms.torchserve.front.configuration import Flags, configure

    for name in ("log_config", "cpp_log_config", "plugins_path"):
        if getattr(arguments, name):
            log.warning(f"haizen does not act on --{name.replace('_', '-')}")
    given = {
        "model_store": arguments.model_store,
        "workflow_store": arguments.workflow_store,
        "load_models": ",".join(arguments.models or ()),
        "disable_token_authorization": "true" * arguments.disable_token_auth,
        "enable_model_api": "true" * arguments.enable_model_api,
    }
    properties = {key: value for key, value in given.items() if value}
    autotune = autotune_for_a_server(arguments)
    start_observing(arguments)
    with daemon.PidFile() as pid_file:
        configuration = configure(Flags(arguments.ts_config, properties, not arguments.no_config_snapshots))
        starter = None if arguments.foreground else daemon.detach()
        pid_file.claim()

        import uvloop

        from haizen.app.torchserve import run_service

        uvloop.run(run_service(configuration, starter, autotune))
    return 0
