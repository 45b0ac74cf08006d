"""s3://, through boto3 and so under the usual AWS settings. It is a `buckets.Service`."""

import contextlib
import functools
import importlib.util
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from haizen.core.errors import MissingExtra, SetupError, one_line
from haizen.sources.buckets import Stored, Unreachable, split

_METADATA_OFF = "AWS_EC2_METADATA_DISABLED"


def settings() -> list[str | None]:
    return [os.environ.get(name) for name in ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_PROFILE")]


@functools.cache
def _client() -> tuple[Any, bool]:
    """And whether it has credentials."""
    import boto3
    import botocore.session
    from botocore.config import Config

    session = botocore.session.get_session()
    # Asking the machine for a role is a call that the user did not name, so it waits for their word.
    if os.environ.get(_METADATA_OFF, "").lower() != "false":
        session.get_component("credential_provider").remove("iam-role")
    has_credentials = session.get_credentials() is not None
    config = Config(connect_timeout=10, signature_version=None if has_credentials else botocore.UNSIGNED)
    return boto3.Session(botocore_session=session).client("s3", config=config), has_credentials


@contextlib.contextmanager
def _asking(source: str, doing: str = "read") -> Iterator[tuple[Any, str, str]]:
    if not importlib.util.find_spec("boto3"):
        raise MissingExtra(source, "aws")
    from boto3.exceptions import Boto3Error
    from botocore import exceptions

    try:
        yield _client()[0], *split(source)
    except exceptions.ClientError as error:
        hint = ""
        if error.response["ResponseMetadata"].get("HTTPStatusCode") == 403 and not _client()[1]:
            hint = f"; no AWS credentials were found (for an EC2 role, set {_METADATA_OFF}=false)"
        raise SetupError(f"cannot {doing} {source}: {one_line(error)}{hint}") from None
    except exceptions.ConnectionError as error:
        raise Unreachable(f"cannot {doing} {source}: {one_line(error)}") from None
    except (exceptions.BotoCoreError, Boto3Error, ValueError) as error:
        raise SetupError(f"cannot {doing} {source}: {one_line(error)}") from None


def _stored(key: str, given: Any) -> Stored:
    return Stored(key, given["ETag"], given.get("Size", given.get("ContentLength")))


def head(address: str) -> Stored | None:
    """It needs no right to list."""
    with _asking(address) as (client, bucket, key):
        try:
            return _stored(key, client.head_object(Bucket=bucket, Key=key))
        except client.exceptions.ClientError as error:
            if error.response["ResponseMetadata"].get("HTTPStatusCode") not in (403, 404):
                raise
    return None


def under(prefix: str) -> Iterator[Stored]:
    with _asking(prefix) as (client, bucket, key):
        for page in client.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=key):
            yield from (_stored(each["Key"], each) for each in page.get("Contents", ()))


def read(address: str) -> bytes:
    with _asking(address) as (client, bucket, key):
        return bytes(client.get_object(Bucket=bucket, Key=key)["Body"].read())


def download(address: str, path: Path) -> None:
    with _asking(address) as (client, bucket, key):
        client.download_file(bucket, key, str(path))


def upload(path: Path, address: str) -> None:
    with _asking(address, "write") as (client, bucket, key):
        client.upload_file(str(path), bucket, key)
