"""Connect to a server: find its address, the certificate to trust, and the key to send."""

import json
import os
import ssl
import string
import threading
from urllib.parse import quote, urlsplit

from haizen.core.errors import SetupError
from haizen.core.messages import Headers, Result
from haizen.host.http import exchange, transport_to
from haizen.host.local_servers import LocalServer, local_servers

_DEFAULT = "http://127.0.0.1:8080"


class Connection:
    """A connection to one server. Each thread has its own socket, and no proxy is used."""

    def __init__(self, url: str | None = None, key: str | None = None, ca_file: str | None = None) -> None:
        url = url or os.environ.get("HAIZEN_SERVER") or _the_only_local_url()
        self._parts = urlsplit(quote(url if "://" in url else f"http://{url}", safe=string.punctuation))
        try:
            if (
                self._parts.scheme not in ("http", "https")
                or not self._parts.hostname
                or self._parts.port == 0
            ):
                raise ValueError
        except ValueError:
            raise SetupError(f"a server's address is like {_DEFAULT}; got {url[:200]!r}") from None
        self.url = f"{self._parts.scheme}://{self._parts.netloc}"
        self.path = self._parts.path.rstrip("/")
        local = _local_server_at(self.url)
        self._key = (key or os.environ.get("HAIZEN_API_KEY") or (local.key if local else "")).strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise SetupError("the key holds characters that no key has")
        self._tls = (
            _tls(ca_file or os.environ.get("HAIZEN_CA_FILE"), local)
            if self._parts.scheme == "https"
            else None
        )
        self._this_thread = threading.local()

    def send(self, method: str, target: str, body: bytes, headers: Headers, timeout: float | None) -> Result:
        sent = [*headers, *[(b"authorization", f"Bearer {self._key}".encode())] * bool(self._key)]
        if not hasattr(self._this_thread, "transport"):
            self._this_thread.transport = transport_to(self.url, self._tls)
        try:
            with exchange(
                self._this_thread.transport, method, self.url + target, timeout, headers=sent, content=body
            ) as response:
                received = [(name.lower(), value) for name, value in response.headers.raw]
                return Result(response.status_code, received, response.read())
        except ConnectionError as error:
            hint = "; HAIZEN_CA_FILE names a certificate to trust" * ("CERTIFICATE_VERIFY" in str(error))
            raise SetupError(f"cannot reach {self.url}: {error}{hint}") from error

    def close(self) -> None:
        if transport := self._this_thread.__dict__.pop("transport", None):
            transport.close()


def failure_message(result: Result) -> str:
    try:
        return str(json.loads(result.body)["error"]["message"])
    except (ValueError, KeyError, TypeError):
        return f"status {result.status}: {' '.join(result.body[:200].decode(errors='replace').split())}"


def _the_only_local_url() -> str:
    urls = [each.url for each in local_servers()]
    if len(urls) > 1:
        raise SetupError(f"several servers are running, so choose one with --server: {', '.join(urls)}")
    return urls[0] if urls else _DEFAULT


def _local_server_at(url: str) -> LocalServer | None:
    url = url.replace("//localhost:", "//127.0.0.1:")
    return next((each for each in local_servers() if each.url == url), None)


def _tls(ca_file: str | None, local: LocalServer | None) -> ssl.SSLContext:
    own = local.certificate if local and not ca_file else None
    try:
        context = ssl.create_default_context(cafile=ca_file or own)
    except OSError as error:
        raise SetupError(f"cannot use the certificate {ca_file or own}: {error.strerror}") from None
    # The client trusts exactly the local server's certificate, which need not name the loopback address.
    if own:
        context.check_hostname = False
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    return context
