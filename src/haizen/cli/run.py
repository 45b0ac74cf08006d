"""The command `haizen run`."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("script", metavar="SCRIPT.py", help="the script to run")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, metavar="...", help="passed to the script")


def run(arguments: argparse.Namespace) -> int:
    import runpy
    import sys
    from pathlib import Path

    from haizen.core.errors import SetupError
    from haizen.host.quiet import disable_telemetry
    from haizen.host.tracebacks import print_user_traceback
    from haizen.platforms.shims import install_konduit, install_shims, offer_greengrass

    script = Path(arguments.script)
    if not script.is_file():
        raise SetupError(f"{script}: no such file")
    disable_telemetry()
    install_shims()
    install_konduit()
    offer_greengrass()
    sys.argv = [arguments.script, *arguments.arguments]
    sys.path.insert(0, str(script.resolve().parent))
    try:
        runpy.run_path(str(script.absolute()), run_name="__main__")
    except Exception as error:
        print_user_traceback(error)
        return 1
    return 0
