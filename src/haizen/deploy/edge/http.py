"""The agent's models over HTTP, with the routes and keys of `haizen serve`."""

from urllib.parse import urlsplit

from haizen.core.errors import SetupError
from haizen.deploy.edge.link import Link
from haizen.deploy.edge.outbox import Outbox
from haizen.host.log import log
from haizen.protocols.native.front.routes import native_routes
from haizen.server.scheduler.server import Server
from haizen.server.state.keys import Keys
from haizen.server.state.sqlite import Store
from haizen.server.transport.admission import Admission
from haizen.server.transport.bodies import BodyReader
from haizen.server.transport.host_guard import Access
from haizen.server.transport.listener import Address, Listener


def address_of(given: str | int, setting: str) -> Address:
    try:
        parts = urlsplit(f"//127.0.0.1:{given}" if str(given).isdecimal() else f"//{given}")
        if not parts.hostname or parts.port is None or parts.path:
            raise ValueError
    except ValueError:
        raise SetupError(f"{setting} must be PORT or HOST:PORT; got {str(given)[:100]!r}") from None
    return Address(parts.hostname, parts.port, setting=setting)


def http_port(given: str | int, server: Server, outbox: Outbox, link: Link) -> Listener:
    for name, meaning, read in (
        ("connected", "Whether the broker is connected", lambda: link.connection is not None),
        ("spool_messages", "Messages that the broker has not acknowledged", lambda: outbox.waiting),
        ("refused_topics", "Topics whose messages the broker refuses", lambda: outbox.refused_topics),
        ("spool_dropped", "Messages dropped since the spool was made", lambda: outbox.dropped),
    ):
        server.metrics.watch(f"haizen_edge_{name}", meaning, read)
    admission = Admission(Keys(Store()), BodyReader(server.limits))
    listener = Listener(address_of(given, "`http`"), native_routes(server), Access(), admission)
    log.info(f"answering HTTP at {listener.url}/predict")
    return listener
