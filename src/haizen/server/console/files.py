"""The page's own files. They hold no data, so they need no key, which a browser could not send for them."""

import functools
import hashlib
from pathlib import Path

from haizen.core.messages import Result, header
from haizen.server.transport.http.exchange import Exchange
from haizen.server.transport.routing import Route

_FOLDER = Path(__file__).with_name("static")
_TYPES = {
    ".html": b"text/html; charset=utf-8",
    ".css": b"text/css; charset=utf-8",
    ".js": b"text/javascript; charset=utf-8",
    ".svg": b"image/svg+xml",
}
# With Trusted Types and no policy, the browser itself refuses to turn any string into markup.
_POLICY = (
    b"default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' blob:; connect-src 'self'; "
    b"base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    b"require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = (
    (b"content-security-policy", _POLICY),
    (b"x-content-type-options", b"nosniff"),
    (b"cache-control", b"no-cache"),
)


def file_routes() -> list[Route]:
    """Returns a fixed route for each file, since a pattern would be tried on every prediction's path."""
    return [
        Route("GET", _path_of(file), functools.partial(_send, file), "nothing")
        for file in sorted(_FOLDER.rglob("*"))
        if file.suffix in _TYPES
    ]


def _path_of(file: Path) -> str:
    return "/" if file.name == "index.html" else f"/console/{file.relative_to(_FOLDER).as_posix()}"


async def _send(file: Path, exchange: Exchange) -> None:
    body = file.read_bytes()
    tag = b'"%s"' % hashlib.sha256(body).hexdigest()[:20].encode()
    headers = [*_HEADERS, (b"content-type", _TYPES[file.suffix]), (b"etag", tag)]
    is_known = tag in header(exchange.headers, b"if-none-match")
    exchange.reply(Result(304, headers, b"") if is_known else Result(200, headers, body))
