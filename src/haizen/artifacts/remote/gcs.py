"""The `buckets.Service` for gs://. It uses Google's client, so Google's usual settings apply."""

import contextlib
import functools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from haizen.artifacts.remote.buckets import Changed, Stored, Unreachable, may_pass, split
from haizen.core.errors import MissingExtra, SetupError, one_line

_METADATA_OFF = "NO_GCE_CHECK"
_EMULATOR = "STORAGE_EMULATOR_HOST"
_RETRY_SECONDS = 20


def settings() -> list[str | None]:
    return [os.environ.get(_EMULATOR)]


@functools.cache
def _client() -> tuple[Any, bool]:
    """Returns the storage client, and whether it has credentials."""
    # The metadata server is a call that the user did not ask for, so it is off except under Vertex AI.
    os.environ.setdefault(_METADATA_OFF, "false" if os.environ.get("AIP_PROJECT_NUMBER") else "true")
    import google.auth
    from google.cloud import storage

    if not os.environ.get(_EMULATOR):
        with contextlib.suppress(google.auth.exceptions.DefaultCredentialsError):
            credentials, project = google.auth.default()
            return storage.Client(project, credentials), True
    return storage.Client.create_anonymous_client(), False


@contextlib.contextmanager
def _asking(address: str, doing: str = "read") -> Iterator[tuple[Any, str, Any]]:
    """Yields the bucket, the key and the retry policy, and turns Google's errors into ours."""
    try:
        client, has_credentials = _client()
    except ImportError:
        raise MissingExtra(address, "gcs") from None
    import requests
    import urllib3
    from google.api_core import exceptions
    from google.auth.exceptions import GoogleAuthError, TransportError
    from google.cloud.storage.exceptions import DataCorruption, InvalidResponse
    from google.cloud.storage.retry import DEFAULT_RETRY

    try:
        bucket, key = split(address)
        yield client.bucket(bucket), key, DEFAULT_RETRY.with_timeout(_RETRY_SECONDS)
    except (
        exceptions.RetryError,
        TransportError,
        requests.RequestException,
        urllib3.exceptions.HTTPError,
        ConnectionError,
        TimeoutError,
    ) as error:
        raise Unreachable(f"cannot {doing} {address}: {one_line(error)}") from None
    except (exceptions.GoogleAPIError, GoogleAuthError, DataCorruption, InvalidResponse, ValueError) as error:
        hint, status = "", getattr(error, "code", None)
        if may_pass(status):
            raise Unreachable(f"cannot {doing} {address}: {one_line(error)}") from None
        if status in (401, 403) and not has_credentials:
            hint = f"; no Google credentials were found (for the machine's own, set {_METADATA_OFF}=false)"
        raise SetupError(f"cannot {doing} {address}: {one_line(error)}{hint}") from None


def _stored(blob: Any) -> Stored:
    return Stored(blob.name, f"{blob.generation} {blob.crc32c}", blob.size)


def head(address: str) -> Stored | None:
    with _asking(address) as (bucket, key, retry):
        blob = bucket.get_blob(key, retry=retry)
        return blob and _stored(blob)


def under(prefix: str) -> Iterator[Stored]:
    with _asking(prefix) as (bucket, key, retry):
        yield from map(_stored, bucket.list_blobs(prefix=key, retry=retry))


def read(address: str, etag: str = "") -> bytes:
    with _asking(address) as (bucket, key, retry):
        from google.api_core.exceptions import NotFound, PreconditionFailed

        generation = int(etag.partition(" ")[0]) if etag else None
        try:
            return bytes(bucket.blob(key).download_as_bytes(if_generation_match=generation, retry=retry))
        except (NotFound, PreconditionFailed):
            if etag:
                raise Changed(address) from None
            raise


def download(address: str, path: Path) -> None:
    with _asking(address) as (bucket, key, retry):
        bucket.blob(key).download_to_filename(str(path), retry=retry)


def upload(path: Path, address: str) -> None:
    with _asking(address, "write") as (bucket, key, retry):
        bucket.blob(key).upload_from_filename(str(path), retry=retry)


def delete(address: str) -> None:
    with _asking(address, "delete") as (bucket, key, retry):
        bucket.blob(key).delete(retry=retry)
