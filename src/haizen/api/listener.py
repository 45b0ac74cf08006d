"""One HTTP port."""

import contextlib
import errno
import ipaddress
import socket
from collections.abc import Collection, Iterable, Iterator

import uvicorn

from haizen.api.connection import Connection
from haizen.api.guard import HostGuard
from haizen.api.routing import Profile, Route
from haizen.core.errors import SetupError

_BACKLOG = 4096
# Longer than common load balancers keep an idle connection, so that they are the ones to close it.
_KEEP_ALIVE_SECONDS = 75


class _Uvicorn(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # Signals belong to the command, which has more to stop than this port.


class Listener:
    def __init__(
        self, host: str, port: int, routes: Iterable[Route], allowed_hosts: Collection[str], grace: float
    ) -> None:
        """Binds at once, so that a busy port is reported before any model is compiled."""
        self._socket = _bind(host, port)
        address, port = self._socket.getsockname()[:2]
        self.url = f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
        on_loopback = ipaddress.ip_address(address).is_loopback
        own_name = [host] if on_loopback and host not in (address, "localhost") else []
        guard = HostGuard(on_loopback, [*allowed_hosts, *own_name])
        config = uvicorn.Config(
            Profile(routes, guard),
            http=Connection,
            ws="none",
            lifespan="off",
            interface="asgi3",
            log_level="error",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            date_header=False,
            backlog=_BACKLOG,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=int(grace) + 1,
        )
        self._uvicorn = _Uvicorn(config)

    async def run(self) -> None:
        """Returns after `close`, once the requests in flight are answered."""
        await self._uvicorn.serve([self._socket])

    def close(self) -> None:
        """A second call stops waiting for requests in flight."""
        if self._uvicorn.should_exit:
            for connection in list(self._uvicorn.server_state.connections):
                connection.transport.abort()
        self._uvicorn.should_exit = True


def _bind(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise SetupError(
                f"port {port} on {host} is already in use; choose another with --port"
            ) from error
        raise SetupError(f"cannot listen on {host} port {port}: {error.strerror}") from error
