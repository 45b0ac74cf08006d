"""The command `haizen predict`."""

import argparse
import sys

from haizen.cli.options import SOURCE_HELP, add_answer_arguments, add_compile_arguments, answer_parameters


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("target", metavar="SOURCE_OR_URL", help=f"a running server's URL, or {SOURCE_HELP}")
    parser.add_argument("files", nargs="+", metavar="FILE", help="a request's body; - is standard input")
    add_answer_arguments(parser)
    add_compile_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    import uvloop

    return uvloop.run(_predict(arguments))


async def _predict(arguments: argparse.Namespace) -> int:
    from pathlib import Path
    from urllib.parse import urlencode

    from haizen.cli.target import as_json_line, connect, read_request
    from haizen.client.connection import failure_message
    from haizen.core.errors import SetupError
    from haizen.core.messages import header, json_result
    from haizen.host.log import log

    for file in arguments.files:  # A missing file is reported before a compile that may take minutes.
        if file != "-" and (not Path(file).exists() or Path(file).is_dir()):
            raise SetupError(f"{file}: no such file")
    query = urlencode(answer_parameters(arguments))
    failed = False
    async with connect(arguments) as send:
        for file in arguments.files:
            result = await send(read_request(file, query))
            if result.status != 200:
                failed = True
                log.error(f"{file}: {failure_message(result)}")
                if len(arguments.files) == 1:
                    break
                # A failed file still gets a line, so that the lines match the files in order.
                result = json_result({"error": {"message": failure_message(result)}})
            elif limit := header(result.headers, b"x-haizen-truncated"):
                log.info(f"{file}: the text was cut to {limit.decode()}")
            sys.stdout.buffer.write(as_json_line(result))
            sys.stdout.flush()
    return int(failed)
