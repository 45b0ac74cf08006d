"""The `buckets.Service` for s3://. It uses boto3, so the usual AWS settings apply."""

import contextlib
import functools
import importlib.util
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from haizen.artifacts.remote.buckets import Changed, Stored, Unreachable, may_pass, split
from haizen.core.errors import MissingExtra, SetupError, one_line

_METADATA_OFF = "AWS_EC2_METADATA_DISABLED"
# This is short because boto3 tries five times before a start can fall back on its cached download.
_SILENCE_SECONDS = 15


def settings() -> list[str | None]:
    return [os.environ.get(name) for name in ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_PROFILE")]


@functools.cache
def _client() -> tuple[Any, bool]:
    """Returns the S3 client, and whether it has credentials."""
    import boto3
    import botocore.session
    from botocore.config import Config

    session = botocore.session.get_session()
    # The instance metadata service is a call that the user did not ask for, so they must opt in.
    if os.environ.get(_METADATA_OFF, "").lower() != "false":
        session.get_component("credential_provider").remove("iam-role")
    has_credentials = session.get_credentials() is not None
    config = Config(
        connect_timeout=10,
        read_timeout=_SILENCE_SECONDS,
        signature_version=None if has_credentials else botocore.UNSIGNED,
    )
    return boto3.Session(botocore_session=session).client("s3", config=config), has_credentials


@contextlib.contextmanager
def _asking(source: str, doing: str = "read") -> Iterator[tuple[Any, str, str]]:
    if not importlib.util.find_spec("boto3"):
        raise MissingExtra(source, "aws")
    from boto3.exceptions import Boto3Error
    from botocore import exceptions

    try:
        yield _client()[0], *split(source)
    except (exceptions.ClientError, exceptions.BotoCoreError, Boto3Error, ValueError) as error:
        message = f"cannot {doing} {source}: {one_line(error)}"
        if _may_pass(error):
            raise Unreachable(message) from None
        if _status_of(error) == 403 and not _client()[1]:
            message += f"; no AWS credentials were found (for an EC2 role, set {_METADATA_OFF}=false)"
        raise SetupError(message) from None


def _status_of(error: Exception) -> int | None:
    response = getattr(error, "response", None)
    return response.get("ResponseMetadata", {}).get("HTTPStatusCode") if isinstance(response, dict) else None


def _may_pass(error: Exception) -> bool:
    from boto3.exceptions import RetriesExceededError
    from botocore.exceptions import ClientError, ConnectionError, HTTPClientError, IncompleteReadError

    if isinstance(error, ClientError):  # S3 gives its own time-out the status 400.
        return may_pass(_status_of(error)) or error.response.get("Error", {}).get("Code") == "RequestTimeout"
    return isinstance(error, ConnectionError | HTTPClientError | IncompleteReadError | RetriesExceededError)


def _stored(key: str, given: Any) -> Stored:
    return Stored(key, given["ETag"], given.get("Size", given.get("ContentLength")))


def head(address: str) -> Stored | None:
    """Looks up one object, which needs no permission to list the bucket."""
    with _asking(address) as (client, bucket, key):
        try:
            return _stored(key, client.head_object(Bucket=bucket, Key=key))
        except client.exceptions.ClientError as error:
            if _status_of(error) not in (403, 404):
                raise
    return None


def under(prefix: str) -> Iterator[Stored]:
    with _asking(prefix) as (client, bucket, key):
        for page in client.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=key):
            yield from (_stored(each["Key"], each) for each in page.get("Contents", ()))


def read(address: str, etag: str = "") -> bytes:
    with _asking(address) as (client, bucket, key):
        try:
            reply = client.get_object(Bucket=bucket, Key=key, **({"IfMatch": etag} if etag else {}))
        except client.exceptions.ClientError as error:
            if etag and _status_of(error) in (404, 412):
                raise Changed(address) from None
            raise
        return bytes(reply["Body"].read())


def download(address: str, path: Path) -> None:
    with _asking(address) as (client, bucket, key):
        client.download_file(bucket, key, str(path))


def upload(path: Path, address: str) -> None:
    with _asking(address, "write") as (client, bucket, key):
        client.upload_file(str(path), bucket, key)


def delete(address: str) -> None:
    with _asking(address, "delete") as (client, bucket, key):
        client.delete_object(Bucket=bucket, Key=key)
