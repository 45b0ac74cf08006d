"""The flags that control how a server tunes a model from its live traffic."""

import argparse
import os
from pathlib import Path

from haizen.cli.flags import add_flag, group_named
from haizen.core.errors import SetupError
from haizen.core.model_spec import AUTOTUNE, AUTOTUNE_KEYS, SETTINGS, Autotune, keys_in


def _absolute(text: str) -> str:
    return str(Path(text).expanduser().absolute())


def add_autotune_arguments(parser: argparse.ArgumentParser, with_min_agreement: bool = False) -> None:
    """`with_min_agreement` is for a command that has no compiling flags."""
    for key in AUTOTUNE_KEYS if with_min_agreement else keys_in(AUTOTUNE):
        overrides = {"type": _absolute} if key == "keep_live_samples" else {}
        add_flag(group_named(parser, AUTOTUNE), SETTINGS[key], **overrides)


def autotune_for_a_server(arguments: argparse.Namespace) -> Autotune:
    given = {key: getattr(arguments, key) for key in AUTOTUNE_KEYS}
    if arguments.compile_handler is None:
        variable = os.environ.get("HAIZEN_COMPILE_HANDLER", "")
        given["compile_handler"] = variable.lower() not in ("0", "false", "no", "off")
    if arguments.optimize is None:
        given["optimize"] = os.environ.get("HAIZEN_OPTIMIZE", "").lower() in ("1", "true", "yes", "on")
    if not given["optimize"] and (arguments.agree_on or arguments.keep_live_samples):
        raise SetupError("--agree-on and --keep-live-samples are settings of --optimize")
    return Autotune(**given)
