"""One HTTP port, or Unix socket."""

import asyncio
import errno
import functools
import ipaddress
import socket
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from haizen.core.errors import SetupError
from haizen.server.telemetry.observer import observer
from haizen.server.transport.admission import Admission
from haizen.server.transport.host_guard import Access, HostGuard
from haizen.server.transport.http.connection import Connection, ConnectionSettings
from haizen.server.transport.observed import Observed
from haizen.server.transport.routing import Profile, Route
from haizen.server.transport.tls import TlsServer, tls_context

_BACKLOG = 4096
_POLL_SECONDS = 0.05


@dataclass(frozen=True)
class Address:
    host: str  # If `port` is None, this is the path of a Unix socket.
    port: int | None
    tls: tuple[str, str] | None = None  # The certificate's file and the key's.
    setting: str = "--port"  # The setting that gave the address, for messages.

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
                guard = HostGuard(on_loopback, replace(access, hosts=[*access.hosts, *own_name]))
        profile, watching = Profile(routes, guard, admission), None if is_private else observer()
        handler = Observed(profile, watching) if watching else profile
        self._settings = ConnectionSettings(handler, "https" if where.tls else "http", is_private)
        self._tls = tls_context(*where.tls) if where.tls else None
        self._closed = asyncio.Event()

    async def run(self) -> None:
        """Serves the port. It returns after `close`, once the requests in flight are answered."""
        settings, loop = self._settings, asyncio.get_running_loop()
        connect = functools.partial(Connection, settings)
        server: TlsServer | asyncio.Server
        if self._tls:
            server = TlsServer(connect, self._socket, self._tls)
        else:
            server = await loop.create_server(connect, sock=self._socket, backlog=_BACKLOG)
        try:
            await self._closed.wait()
        finally:
            server.close()
        settings.is_closing = True
        for connection in list(settings.connections):
            connection.close_when_idle()
        while settings.connections or settings.tasks:
            await asyncio.sleep(_POLL_SECONDS)
        if self._where.port is None:
            Path(self._where.host).unlink(missing_ok=True)

    def close(self) -> None:
        """Stops taking requests. A second call also stops waiting for the requests in flight."""
        if self._closed.is_set():
            for connection in list(self._settings.connections):
                connection.abort()
        self._closed.set()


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
