"""The `haizen` command. Commands import their machinery only when they run, so --help is instant."""

import argparse
import importlib
import os
import re
import sys
from typing import Any, NoReturn

from haizen.core.errors import HaizenError
from haizen.core.redaction import text_without_url_secrets
from haizen.core.version import __version__

_COMMANDS = (
    "serve", "compile", "predict", "batch", "bench", "deploy", "list", "logs", "traffic", "rollback",
    "undeploy", "keys", "jobs", "export", "image", "kubernetes", "edge", "fleet", "torchserve", "run",
)  # fmt: skip


class _Parser(argparse.ArgumentParser):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._negative_number_matcher = re.compile(r"-\d")  # So that -1,1 is a value, and not a flag.

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"haizen: error: {text_without_url_secrets(message)} (see {self.prog} --help)\n")


def main() -> None:
    parser = _Parser(
        prog="haizen", description="Serve a model, compiled for this machine.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=f"haizen {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    for name in _COMMANDS:
        module = importlib.import_module(f"haizen.cli.{name}")
        summary = module.__doc__
        # TorchServe takes the start of a flag, and scripts rely on it: --model-s, --no-config-snapshot.
        command = commands.add_parser(
            name, help=summary, description=summary, allow_abbrev=name == "torchserve"
        )
        command.set_defaults(run=module.run, parser=command)
        module.add_arguments(command)
    arguments, extras = parser.parse_known_args()
    if "run" not in arguments:
        parser.print_help()
        sys.exit(2)
    if "passed_on" in arguments:
        arguments.passed_on = extras
    elif extras:
        # Sources and files may stand on both sides of a flag.
        arguments = arguments.parser.parse_intermixed_args(sys.argv[2:])
    try:
        sys.exit(arguments.run(arguments))
    except HaizenError as error:
        sys.exit(f"haizen: error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:
        os._exit(141)
    except Exception as error:
        from haizen.host.child import explain
        from haizen.host.quiet import debugging

        if debugging():
            raise
        sys.exit(f"haizen: error: {explain(error)}")
