"""Build the parser of `haizen`, or of one of its commands."""

import argparse
import re
from collections.abc import Iterable
from typing import Any, NoReturn, Protocol

from haizen.cli.commands import COMMANDS, GROUPS
from haizen.core.redaction import text_without_url_secrets
from haizen.core.registry import Registry
from haizen.core.version import __version__


class CommandModule(Protocol):
    def add_arguments(self, parser: argparse.ArgumentParser) -> None: ...

    def run(self, arguments: argparse.Namespace) -> int | None: ...


COMMAND_MODULES = Registry[CommandModule]("commands")


class _Formatter(argparse.HelpFormatter):
    def add_usage(
        self, usage: str | None, actions: Iterable[argparse.Action], groups: Any, prefix: str | None = None
    ) -> None:
        """The usage line shows only what is required, since the flags are listed under it."""
        actions = list(actions)
        shown = [each for each in actions if each.required or not each.option_strings]
        if any(each not in shown and each.dest != "help" for each in actions):
            shown.append(argparse.Action([], "FLAG", nargs="*"))
        super().add_usage(usage, shown, [], prefix)


class Parser(argparse.ArgumentParser):
    """A parser whose help starts with `opening`, unwrapped, and which reports a mistake in one line."""

    def __init__(self, *arguments: Any, opening: str = "", **options: Any) -> None:
        options.setdefault("formatter_class", _Formatter)
        super().__init__(*arguments, **options)
        self.opening = opening
        self._negative_number_matcher = re.compile(r"-\d")  # This makes -1,1 a value, and not a flag.

    def format_help(self) -> str:
        return self.opening + super().format_help()

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"haizen: error: {text_without_url_secrets(message)} (see {self.prog} --help)\n")


def as_a_sentence(summary: str) -> str:
    return f"{summary[0].upper()}{summary[1:]}."


def examples_of(name: str) -> list[str]:
    return [f"haizen {name} {each}".rstrip() for each in COMMANDS[name].examples]


def opening(summary: str, examples: Iterable[str]) -> str:
    return f"{as_a_sentence(summary)}\n\n" + "".join(f"  $ {each}\n" for each in examples) + "\n"


def top_parser() -> Parser:
    """Returns the parser of `haizen` itself. It imports no command, so `haizen --help` is instant."""
    groups = (
        f"{title}:\n" + "".join(f"  {name:<12}{command.summary}\n" for name, command in commands.items())
        for title, commands in GROUPS.items()
    )
    parser = Parser(
        prog="haizen",
        usage="haizen COMMAND ...",
        opening=opening("serve a model, compiled for this machine", examples_of("serve")[:1]),
        description="\n".join(groups),
        epilog="`haizen COMMAND --help` shows a command's examples and flags.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"haizen {__version__}")
    parser.add_argument("command", nargs="?", choices=COMMANDS, metavar="COMMAND", help=argparse.SUPPRESS)
    return parser


def command_parser(name: str) -> Parser:
    module = COMMAND_MODULES[name]
    parser = Parser(
        prog=f"haizen {name}",
        opening=opening(COMMANDS[name].summary, examples_of(name)),
        # TorchServe accepts abbreviated flags such as --model-s, and users' scripts rely on that.
        allow_abbrev=name == "torchserve",
    )
    parser.set_defaults(run=module.run, parser=parser)
    module.add_arguments(parser)
    return parser


def parse(words: list[str]) -> argparse.Namespace:
    """Parses the words that follow `haizen`. It exits after a mistake or after --help."""
    if not words or words[0] not in COMMANDS:
        parser = top_parser()
        parser.parse_args(words)
        parser.print_help()
        parser.exit(2)
    parser = command_parser(words[0])
    arguments, extras = parser.parse_known_args(words[1:])
    if "passed_on" in arguments:
        arguments.passed_on = extras
    elif extras:
        try:  # Sources and files may stand on both sides of a flag.
            return parser.parse_intermixed_args(words[1:])
        except TypeError:  # argparse cannot mix them for a command that has subcommands.
            parser.error(f"unrecognized arguments: {' '.join(extras)}")
    return arguments
