"""Outgoing HTTP, through httpx, which is imported only once a request is made.

This uses httpx's transports and not its `Client`, which logs each URL with its signature, keeps cookies,
trusts certifi's authorities in place of the system's, and sends loopback requests to a proxy.
"""

import contextlib
import ipaddress
import ssl
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from haizen.core.errors import one_line
from haizen.core.version import __version__

if TYPE_CHECKING:
    import httpx

_CONNECT_SECONDS = 10


def transport_to(
    url: str, tls: ssl.SSLContext | None = None, may_use_a_proxy: bool = False
) -> "httpx.HTTPTransport":
    """Returns a transport, which keeps its connections open until the caller closes it.

    By default it trusts the system's certificate authorities and SSL_CERT_FILE.
    """
    import httpx

    proxy = _proxy_for(url) if may_use_a_proxy else None
    # Plain HTTP skips loading the certificate authorities, which takes longer than most requests.
    is_plain = urlsplit(url).scheme == "http"
    tls = tls or (ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT) if is_plain else ssl.create_default_context())
    try:
        return httpx.HTTPTransport(verify=tls, proxy=proxy)
    except (ValueError, ImportError, httpx.InvalidURL):  # httpx's message would show the proxy's password.
        raise ConnectionError("the proxy's address in the environment is not an HTTP proxy's") from None


@contextlib.contextmanager
def exchange(
    transport: "httpx.HTTPTransport", method: str, url: str, timeout: float | None, **parts: Any
) -> Iterator["httpx.Response"]:
    """Sends one request, and follows no redirect. `parts` are the keyword arguments of `httpx.Request`.

    `timeout` is the longest wait for more bytes. Any failure raises ConnectionError, even while the body is
    being read.
    """
    import httpx

    timeouts = httpx.Timeout(timeout, connect=timeout or _CONNECT_SECONDS).as_dict()
    try:
        request = httpx.Request(method, url, extensions={"timeout": timeouts}, **parts)
        request.headers.setdefault("user-agent", f"haizen/{__version__}")
        request.headers.setdefault("accept-encoding", "identity")
        with contextlib.closing(transport.handle_request(request)) as response:
            response.request = request
            yield response
    except httpx.LocalProtocolError:  # httpx's message quotes the header, which may hold a key.
        raise ConnectionError(
            "a header, such as a key or a token, has a line break or a space at its end"
        ) from None
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise ConnectionError(one_line(error)) from error


def is_loopback(host: str | None) -> bool:
    with contextlib.suppress(ValueError):
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    return False


def _proxy_for(url: str) -> str | None:
    from urllib.request import getproxies, proxy_bypass

    parts = urlsplit(url)
    proxy = getproxies().get(parts.scheme)
    if not proxy or is_loopback(parts.hostname) or proxy_bypass(parts.netloc):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"
