"""Download one file, with progress. An interrupted download resumes, in this run or a later one."""

import math
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from haizen.artifacts.remote.meter import metered
from haizen.artifacts.remote.rate_limits import RetryBudget, seconds_asked
from haizen.core.errors import SetupError, one_line
from haizen.core.redaction import without_secrets
from haizen.host.files import lock_for, publish, sha256_of
from haizen.host.http import exchange, transport_to

if TYPE_CHECKING:
    import httpx

_ATTEMPTS_WITHOUT_PROGRESS = 3
_SILENCE_SECONDS = 120
_MAX_REDIRECTS = 10
_LONGEST_REFUSAL = 10_000


class DownloadFailed(SetupError):
    """The network or the server is at fault, so a later try may work."""

    refusal: "httpx.Response | None" = None  # The server's last reply, if any. Only a short body is kept.


def download(
    url: str,
    destination: Path,
    *,
    sha256: str | None = None,
    credentials: Mapping[str, str] | None = None,
    refresh: bool = False,
    admits: Callable[[str], bool] = lambda url: True,
    limit: float = math.inf,
) -> None:
    """Downloads `url`. `admits` must approve each redirect's URL, and `limit` is in bytes.

    `credentials` are headers that go only to the URL's own host. Progress goes to `host.progress`.
    """
    destination.parent.mkdir(parents=True, exist_ok=True)
    with lock_for(destination):
        if destination.exists() and not refresh:
            return
        transfer = _Transfer(url, destination, credentials or {}, admits, limit)
        transfer.finish()
        transfer.validator.unlink(missing_ok=True)
        if sha256 and (arrived := sha256_of(transfer.partial)) != sha256:
            transfer.partial.unlink()
            raise SetupError(f"{without_secrets(url)}: expected SHA-256 {sha256}, but it has {arrived}")
        publish(transfer.partial, destination)


def size_of(url: str) -> int | None:
    """Asks for a file's size with HEAD. Returns None if that is refused, as a signed URL may do."""
    shown = without_secrets(url)
    for _ in range(_MAX_REDIRECTS + 1):
        try:
            with (
                transport_to(url, may_use_a_proxy=True) as transport,
                exchange(transport, "HEAD", url, _SILENCE_SECONDS) as reply,
            ):
                length = reply.headers.get("Content-Length", "")
        except ConnectionError as error:
            raise DownloadFailed(f"cannot download {shown}: {one_line(error)}") from None
        if reply.status_code in (404, 410):
            raise DownloadFailed(f"cannot download {shown}: the server answered {reply.status_code}")
        if not reply.has_redirect_location:
            return int(length) if reply.is_success and length.isdecimal() else None
        url = _redirection(reply)
    return None


def _redirection(response: "httpx.Response") -> str:
    url = response.url.join(response.headers["Location"])
    if url.scheme not in ("https", response.url.scheme):
        raise SetupError(f"{without_secrets(str(response.url))} redirects to a URL that is not https://")
    return str(url)


class _Transfer:
    def __init__(
        self,
        url: str,
        destination: Path,
        credentials: Mapping[str, str],
        admits: Callable[[str], bool],
        limit: float,
    ) -> None:
        self._limit = limit
        self._url, self._admits = url, admits
        self._name = destination.name
        self._credentials = credentials
        self.partial = destination.with_name(f".{self._name}.partial")
        # The ETag or date of what is in `partial`, so that two versions are never spliced.
        self.validator = destination.with_name(f".{self._name}.validator")

    def finish(self) -> None:
        furthest, failures = self._bytes_held(), 0
        budget = RetryBudget(self._name)
        while True:
            try:
                if (refusal := self._attempt()) is None:
                    return
            except ConnectionError as error:
                problem, refusal = one_line(error), None
            else:
                status = refusal.status_code
                problem = f"the server answered {status} {refusal.reason_phrase}"
                if status == 416:
                    self.validator.unlink(missing_ok=True)
                elif status < 500 and status != 429:
                    break
                elif (seconds := seconds_asked(refusal.headers)) is not None:
                    if budget.wait(seconds):
                        continue
                    problem += f", and asks to wait {seconds:,.0f} s"
                    break
            failures = 0 if self._bytes_held() > furthest else failures + 1
            furthest = max(furthest, self._bytes_held())
            if failures == _ATTEMPTS_WITHOUT_PROGRESS:
                break
            time.sleep(0.5 * failures)
        failure = DownloadFailed(f"cannot download {without_secrets(self._url)}: {problem}")
        failure.refusal = refusal
        raise failure

    def _bytes_held(self) -> int:
        return self.partial.stat().st_size if self.partial.exists() and self.validator.exists() else 0

    def _attempt(self) -> "httpx.Response | None":
        """Returns the server's reply if that was not the file."""
        url, credentials, held = self._url, self._credentials, self._bytes_held()
        resuming = {"Range": f"bytes={held}-", "If-Range": self.validator.read_text()} if held else {}
        for _ in range(_MAX_REDIRECTS + 1):
            with (
                transport_to(url, may_use_a_proxy=True) as transport,
                exchange(
                    transport, "GET", url, _SILENCE_SECONDS, headers={**credentials, **resuming}
                ) as response,
            ):
                if response.is_success:
                    self._receive(response, held)
                    return None
                if not response.has_redirect_location:
                    return _with_a_short_body(response)
                before, url = response.url, self._redirected(response)
                credentials = credentials if before.join(url).netloc == before.netloc else {}
        return response

    def _redirected(self, response: "httpx.Response") -> str:
        if not self._admits(url := _redirection(response)):
            raise SetupError(f"it redirects to {without_secrets(url)}, which is not allowed")
        return url

    def _receive(self, response: "httpx.Response", held: int) -> None:
        etag = response.headers.get("ETag", "")
        version = etag if etag.startswith('"') else response.headers.get("Last-Modified", "")
        if response.status_code != 206:
            held = 0
            self.partial.unlink(missing_ok=True)
            self.validator.unlink(missing_ok=True)
            if version and version.isascii():
                self.validator.write_text(version)
        elif not self._continues(held, version, response.headers.get("Content-Range", "")):
            self.validator.unlink(missing_ok=True)
            raise ConnectionError("the file changed during the download")
        length = response.headers.get("Content-Length")
        total = held + int(length) if length else None
        with self.partial.open("ab") as file, metered(self._name, held, total) as show:
            for chunk in _chunks(response, file.tell, total):
                file.write(chunk)
                show(file.tell())
                if file.tell() > self._limit:
                    self.partial.unlink()
                    raise SetupError(f"{without_secrets(self._url)} has more than {self._limit:,} bytes")

    def _continues(self, held: int, version: str, content_range: str) -> bool:
        same_version = held > 0 and version in ("", self.validator.read_text())
        return same_version and content_range.startswith(f"bytes {held}-")


def _with_a_short_body(response: "httpx.Response") -> "httpx.Response":
    """Reads the body of a 401 or a 403, which may say why, unless it is long or its length is unknown."""
    length = response.headers.get("Content-Length", "")
    if response.status_code in (401, 403) and length.isdecimal() and int(length) <= _LONGEST_REFUSAL:
        response.read()
    return response


def _chunks(response: "httpx.Response", position: Callable[[], int], total: int | None) -> Iterator[bytes]:
    import httpx

    try:
        yield from response.iter_raw()
    except httpx.RemoteProtocolError as error:
        of_all = f" of {total}" if total else ""
        raise ConnectionError(f"the connection closed after {position()}{of_all} bytes") from error
