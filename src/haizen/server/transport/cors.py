"""Let pages from the origins that --allow-origin names read the server's replies."""

from urllib.parse import urlsplit

from haizen.core.errors import Forbidden, SetupError
from haizen.core.messages import Headers, Result, header
from haizen.server.state.keys import Need
from haizen.server.transport.http.exchange import Exchange

_USUAL_PORTS = {"http": 80, "https": 443}
# A cache must not give one origin's reply to another, nor a reply without these headers to a page.
_VARY = (b"vary", b"origin")
_PREFLIGHT_SECONDS = b"600"


def as_browsers_send_it(origin: str) -> str:
    """Returns the origin in the form of the Origin header, which is compared with it byte for byte."""
    if origin == "*":
        return origin
    try:
        parts = urlsplit(origin)
        host, port = (parts.hostname or "").encode("idna").decode(), parts.port
    except ValueError:
        host = ""
    if not (host and parts.scheme) or "*" in host or parts.username or parts.path.strip("/") or parts.query:
        raise SetupError(
            f"--allow-origin takes an origin such as https://app.example.com, or '*'; got {origin!r}"
        )
    shown_port = "" if port in (None, _USUAL_PORTS.get(parts.scheme)) else f":{port}"
    return f"{parts.scheme}://{f'[{host}]' if ':' in host else host}{shown_port}"


def reply_headers(origin: bytes) -> Headers:
    """`origin` is an allowed page's, or empty for any other caller."""
    if not origin:
        return [_VARY]
    return [(b"access-control-allow-origin", origin), (b"access-control-expose-headers", b"*"), _VARY]


def preflight(exchange: Exchange) -> Result | None:
    """Returns the answer if the request is a preflight.

    Every preflight succeeds, because a page cannot read why one failed. It reads the real request's refusal.
    """
    method = header(exchange.headers, b"access-control-request-method")
    if exchange.method != "OPTIONS" or not method:
        return None
    headers = [
        (b"access-control-allow-methods", method),
        (b"access-control-allow-headers", header(exchange.headers, b"access-control-request-headers")),
        (b"access-control-allow-private-network", b"true"),
        (b"access-control-max-age", _PREFLIGHT_SECONDS),
    ]
    return Result(204, headers, b"")


def check_that_a_page_may_call(need: Need) -> None:
    """Some routes load code and need no key by default, so `--allow-origin '*'` must not open them."""
    if need not in ("nothing", "predict"):
        raise Forbidden("--allow-origin lets a page make predictions, but not manage this server")
