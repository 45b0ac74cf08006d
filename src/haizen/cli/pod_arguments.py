"""Check arguments for a `haizen serve` that will run in a pod, and be written into a manifest."""

import argparse
import re
from collections.abc import Sequence

from haizen.artifacts.kinds import is_a_path
from haizen.artifacts.relative import is_a_file_setting
from haizen.cli import serve
from haizen.cli.autotune import autotune_for_a_server
from haizen.cli.limits import scaling_of
from haizen.cli.options import compile_orders
from haizen.core.errors import SetupError
from haizen.core.model_spec import PATH_KEYS, CompileOrder
from haizen.core.redaction import SECRET_VARIABLE, has_a_secret_url
from haizen.deploy.kubernetes.workload import Serving

_NOT_IN_A_POD = {
    "--host": "it listens on every address",
    "--state": "its URL is a secret, so use --shared-state",
    "--tls-cert": "use --tls-secret",
    "--tls-key": "use --tls-secret",
    "--reload": "its files do not change",
    "--import-state": "it has no state of its own to import",
}
_LOWEST_PORT = 1024


def read_serving(
    given: Sequence[str], parser_type: type[argparse.ArgumentParser]
) -> tuple[Serving, list[str]]:
    """Checks the arguments, and returns what the manifest needs to know of them and the models' names."""
    words = tuple(word for word in given if word != "--")
    for word in words:
        _check_word(word)
    parser = parser_type(prog="haizen serve", allow_abbrev=False)
    serve.add_arguments(parser)
    arguments = parser.parse_intermixed_args(words)
    # These calls refuse bad flags here, and not later in a crashing pod.
    scaling_of(arguments), autotune_for_a_server(arguments)
    orders = compile_orders(arguments.sources or ["model=/"], arguments)
    names = [order.name for order in orders if arguments.sources]
    for name in (each for each in names if names.count(each) > 1):
        raise SetupError(f"two models are named {name!r}; name them yourself, as in NAME=SOURCE")
    for order in orders:
        _check_order(order)
    _check_paths(arguments)
    port = 8080 if arguments.port is None else arguments.port
    if min(port, arguments.grpc_port or port) < _LOWEST_PORT or port == arguments.grpc_port:
        raise SetupError(f"a pod's ports must differ, and be {_LOWEST_PORT} or higher, since it is not root")
    serving = Serving(
        words,
        tuple(arguments.sources),
        port,
        arguments.grpc_port,
        drain_seconds=max(arguments.timeout, arguments.hang_timeout),
        needs_keys=arguments.require_keys is not False,
        lists_hosts=bool(arguments.allow_host),
        reserves_gpus="GPU" in dict(arguments.resources),
        uses_ray=bool(arguments.ray),
    )
    return serving, names


def _check_word(word: str) -> None:
    if (flag := word.partition("=")[0]) in _NOT_IN_A_POD:
        raise SetupError(f"{flag} is not for a pod: {_NOT_IN_A_POD[flag]}")
    if has_a_secret_url(word):  # The message leaves out the word, because it holds the secret.
        raise SetupError("a URL with a password or a signature would stand in the manifest; see --env-from")
    if re.search("[\ud800-\udfff]", word):
        raise SetupError(f"a manifest holds only UTF-8; got {word[:100]!a}")


def _check_order(order: CompileOrder) -> None:
    for name in filter(SECRET_VARIABLE.fullmatch, order.spec.env):
        raise SetupError(f"--env {name} would stand in the manifest; put it in a Secret, for --env-from")
    for key in PATH_KEYS:
        if is_a_file_setting(key, given := getattr(order.spec, key)):
            _check_path(given)


def _check_paths(arguments: argparse.Namespace) -> None:
    for path in (arguments.config, arguments.fleet):
        _check_path(path and str(path))
    for folder in (arguments.capture, arguments.keep_live_samples):
        if folder and not folder.startswith("/tmp/"):
            raise SetupError(f"a pod can write only under /tmp; got {folder!r}")


def _check_path(given: str | None) -> None:
    if given and is_a_path(given) and not given.startswith("/"):
        raise SetupError(
            f"a pod cannot read {given!r} on this machine; `haizen image` puts a model into the image. "
            "Or give a URL, or a path in the image that starts with /"
        )
