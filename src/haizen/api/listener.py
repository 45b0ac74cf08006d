"""One HTTP port, or Unix socket."""

import contextlib
import errno
import ipaddress
import socket
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import uvicorn

from haizen.api.admission import Admission
from haizen.api.connection import Connection, OwnConnection, PortState
from haizen.api.guard import Access, HostGuard
from haizen.api.observed import Observed
from haizen.api.routing import Profile, Route
from haizen.api.unseen_clients import UNSEEN
from haizen.core.errors import SetupError
from haizen.serving.observer import observer

_BACKLOG = 4096
# Longer than common load balancers keep an idle connection, so that they are the ones to close it.
_KEEP_ALIVE_SECONDS = 75


class _Uvicorn(uvicorn.Server):
    def __init__(self, config: uvicorn.Config) -> None:
        super().__init__(config)
        self.server_state: PortState = PortState()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self.server_state.is_closing = True
        await super().shutdown(sockets)

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # Signals belong to the command, which has more to stop than this port.


@dataclass(frozen=True)
class Address:
    host: str  # Or, with no port, the path of a Unix socket.
    port: int | None
    tls: tuple[str, str] | None = None  # The certificate's file and the key's.
    setting: str = "--port"  # Where it came from, for messages.

    @property
    def place(self) -> tuple[str, int | None]:
        return self.host, self.port


class Listener:
    def __init__(
        self,
        where: Address,
        routes: Iterable[Route],
        access: Access | None,
        admission: Admission | None = None,
        is_private: bool = False,
    ) -> None:
        """Binds at once, so that a busy port is reported before any model is compiled.

        `access` is None where the routes ask for a key, which a web page cannot know. A private listener
        answers only the server's own workers, and is not observed.
        """
        self._socket, self._where = bind(where), where
        guard, self.port = None, 0
        if where.port is None:
            self.url = f"unix:{where.host}"
        else:
            address, port = self._socket.getsockname()[:2]
            self.port = port
            scheme = "https" if where.tls else "http"
            self.url = f"{scheme}://[{address}]:{port}" if ":" in address else f"{scheme}://{address}:{port}"
            on_loopback = ipaddress.ip_address(address).is_loopback
            own_name = [where.host] if on_loopback and where.host not in (address, "localhost") else []
            if access:
                guard = HostGuard(on_loopback, [*access.hosts, *own_name], access.origins, access.setting)
        certificate, key = where.tls or (None, None)
        profile, watching = Profile(routes, guard, admission), None if is_private else observer()
        config = uvicorn.Config(
            Observed(profile, watching) if watching else profile,
            http=OwnConnection if is_private else Connection,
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
            ssl_certfile=certificate,
            ssl_keyfile=key,
        )
        try:
            config.load()
        except OSError as error:
            raise SetupError(
                f"cannot use the certificate {certificate} and the key {key}: {error}"
            ) from error
        self._uvicorn = _Uvicorn(config)

    async def run(self) -> None:
        """Returns after `close`, once the requests in flight are answered."""
        with UNSEEN.watching(self.port) if self._where.tls else contextlib.nullcontext():
            await self._uvicorn.serve([self._socket])
        if self._where.port is None:
            Path(self._where.host).unlink(missing_ok=True)

    def close(self) -> None:
        """A second call stops waiting for requests in flight."""
        if self._uvicorn.should_exit:
            for connection in list(self._uvicorn.server_state.connections):
                connection.transport.abort()
        self._uvicorn.should_exit = True


def bind(where: Address) -> socket.socket:
    host, port = where.host, where.port
    place = host if port is None else f"port {port} on {host}"
    try:
        if port is None:
            _remove_if_abandoned(Path(host))
            return socket.create_server(host, family=socket.AF_UNIX, backlog=_BACKLOG)
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise SetupError(f"{place} is already in use; choose another with {where.setting}") from error
        raise SetupError(f"cannot listen on {place}: {error.strerror}") from error


def _remove_if_abandoned(path: Path) -> None:
    with socket.socket(socket.AF_UNIX) as probe:
        if path.is_socket() and probe.connect_ex(str(path)) == errno.ECONNREFUSED:
            path.unlink()
