"""Keep web pages from using a keyless server through their visitors' browsers."""

import ipaddress
from collections.abc import Collection
from dataclasses import dataclass

from haizen.core.errors import Forbidden
from haizen.core.messages import Headers


@dataclass(frozen=True)
class Access:
    """The hosts and origins, beside the server's own, that may call a listener that asks for no key."""

    hosts: Collection[str] = ()
    origins: Collection[str] = ()
    setting: str = "--allow-host"  # The setting that gave `hosts`, for messages.
    # Whether the listener itself answers those origins' preflights and marks its replies as theirs to read.
    adds_cors: bool = False


class HostGuard:
    """A foreign Origin is a cross-site request. On loopback, a foreign Host is DNS rebinding."""

    def __init__(self, on_loopback: bool, access: Access) -> None:
        self._names = {_name(host) for host in access.hosts}
        self._origins, self._setting = access.origins, access.setting
        self.adds_cors = access.adds_cors and bool(access.origins)
        self._advice = "; --allow-origin admits one" * access.adds_cors
        self._checks_host = (on_loopback or bool(self._names)) and "*" not in self._names
        self._last_good_host = b""

    def check(self, headers: Headers) -> bytes:
        """Returns the Origin if it is one of the allowed foreign ones, and otherwise nothing."""
        host = origin = b""
        for name, value in headers:
            if name == b"host":
                host = value
            elif name == b"origin":
                origin = value
        if self._checks_host and host != self._last_good_host:
            shown = host.decode("latin-1")[:200]
            if host and not self._allows(_name(shown)):
                raise Forbidden(f"the host {shown!r} is not this server's; {self._setting} admits a name")
            self._last_good_host = host
        if origin and origin.partition(b"://")[2].lower() != host.lower():
            shown = origin.decode("latin-1")[:200]
            if shown in self._origins:
                return origin
            # Behind a proxy, the server's own pages come from one of its other names.
            if _name(shown.partition("://")[2]) in self._names:
                return b""
            if "*" in self._origins:
                return origin
            raise Forbidden(f"pages from {shown!r} may not call this server{self._advice}")
        return b""

    def _allows(self, name: str) -> bool:
        if name in self._names or name == "localhost" or name.endswith(".localhost"):
            return True
        try:
            ipaddress.ip_address(name)  # DNS rebinding needs a name, so an IP address is safe.
        except ValueError:
            return False
        return True


def _name(host: str) -> str:
    """Returns the host's name in lower case, without its port."""
    return (
        (host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]).lower().rstrip(".")
    )
