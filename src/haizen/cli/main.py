"""The `haizen` command. Commands import their machinery only when they run, so --help is instant."""

import os
import sys

from haizen.cli.parser import parse
from haizen.cli.state import state_in_the_environment
from haizen.core.errors import HaizenError


def main() -> None:
    state_in_the_environment()
    arguments = parse(sys.argv[1:])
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
