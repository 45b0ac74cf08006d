"""Download one file, with progress. An interrupted download resumes, in this run or a later one."""

import http.client
import math
import sys
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

from haizen.artifacts.rate_limits import RetryBudget, seconds_asked
from haizen.core.errors import SetupError, one_line
from haizen.core.redaction import without_secrets
from haizen.core.settings import MB
from haizen.core.version import __version__
from haizen.host.files import lock_for, publish, sha256_of
from haizen.host.log import log

_ATTEMPTS_WITHOUT_PROGRESS = 3
_SILENCE_SECONDS = 120
_NETWORK_ERRORS = (urllib.error.URLError, http.client.HTTPException, ConnectionError, TimeoutError)


class DownloadFailed(SetupError):
    """The network or the server is at fault, so a later try may work."""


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
    """`admits` judges each URL that the server redirects to. `limit` is in bytes."""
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


class _Redirects(urllib.request.HTTPRedirectHandler):
    def __init__(self, admits: Callable[[str], bool]) -> None:
        self._admits = admits

    def redirect_request(self, req, fp, code, msg, headers, newurl):  # type: ignore[no-untyped-def]
        if urlsplit(newurl).scheme not in ("https", req.type):
            raise SetupError(f"{without_secrets(req.full_url)} redirects to a URL that is not https://")
        if not self._admits(newurl):
            raise SetupError(f"it redirects to {without_secrets(newurl)}, which is not allowed")
        redirected = super().redirect_request(req, fp, code, msg, headers, newurl)
        if redirected is not None and redirected.host == req.host:
            for name, value in req.unredirected_hdrs.items():
                redirected.add_unredirected_header(name, value)
        return redirected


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
        self._url, self._opener = url, urllib.request.build_opener(_Redirects(admits))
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
                return self._attempt()
            except urllib.error.HTTPError as error:
                problem = f"the server answered {error.code} {error.reason}"
                if error.code == 416:
                    self.validator.unlink(missing_ok=True)
                elif error.code < 500 and error.code != 429:
                    break
                elif (seconds := seconds_asked(error.headers)) is not None:
                    if budget.wait(seconds):
                        continue
                    problem += f", and asks to wait {seconds:,.0f} s"
                    break
            except _NETWORK_ERRORS as error:
                query = urlsplit(self._url).query  # Python quotes a URL that it cannot send.
                problem = one_line(error).replace(f"?{query}", "") if query else one_line(error)
            failures = 0 if self._bytes_held() > furthest else failures + 1
            furthest = max(furthest, self._bytes_held())
            if failures == _ATTEMPTS_WITHOUT_PROGRESS:
                break
            time.sleep(0.5 * failures)
        raise DownloadFailed(f"cannot download {without_secrets(self._url)}: {problem}")

    def _bytes_held(self) -> int:
        return self.partial.stat().st_size if self.partial.exists() and self.validator.exists() else 0

    def _attempt(self) -> None:
        request = urllib.request.Request(self._url, headers={"User-Agent": f"haizen/{__version__}"})
        for name, value in self._credentials.items():
            request.add_unredirected_header(name, value)
        if held := self._bytes_held():
            request.add_header("Range", f"bytes={held}-")
            request.add_header("If-Range", self.validator.read_text())
        with self._opener.open(request, timeout=_SILENCE_SECONDS) as response:
            etag = response.headers.get("ETag", "")
            version = etag if etag.startswith('"') else response.headers.get("Last-Modified", "")
            if response.status != 206:
                held = 0
                self.partial.unlink(missing_ok=True)
                self.validator.unlink(missing_ok=True)
                if version:
                    self.validator.write_text(version)
            elif not self._continues(held, version, response.headers.get("Content-Range", "")):
                self.validator.unlink(missing_ok=True)
                raise ConnectionError("the file changed during the download")
            total = None if response.length is None else held + response.length
            with self.partial.open("ab") as file, _progress(self._name, held, total) as show:
                while chunk := response.read1(1 << 20):
                    file.write(chunk)
                    show(file.tell())
                    if file.tell() > self._limit:
                        self.partial.unlink()
                        raise SetupError(f"{without_secrets(self._url)} has more than {self._limit:,} bytes")
                if total is not None and file.tell() != total:
                    raise ConnectionError(f"the connection closed after {file.tell()} of {total} bytes")

    def _continues(self, held: int, version: str, content_range: str) -> bool:
        same_version = held > 0 and version in ("", self.validator.read_text())
        return same_version and content_range.startswith(f"bytes {held}-")


@contextmanager
def _progress(name: str, done: int, total: int | None) -> Iterator[Callable[[int], None]]:
    """A bar on a terminal; elsewhere a line every few seconds. Small files pass in silence."""
    if total is not None and total < MB:
        yield lambda done: None
    elif sys.stderr.isatty():
        from rich import progress
        from rich.console import Console

        with progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.DownloadColumn(),
            progress.TransferSpeedColumn(),
            progress.TimeRemainingColumn(),
            console=Console(stderr=True),
        ) as bar:
            task = bar.add_task(name, total=total, completed=done)
            yield lambda done: bar.update(task, completed=done)
    else:
        next_line_at = 0.0

        def show(done: int) -> None:
            nonlocal next_line_at
            if time.monotonic() >= next_line_at or done == total:
                next_line_at = time.monotonic() + 5
                log.info(f"downloading {name}: {done / MB:.0f}{f' of {total / MB:.0f}' if total else ''} MB")

        yield show
