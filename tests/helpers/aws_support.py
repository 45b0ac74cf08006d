"""S3 as a real server on loopback, SageMaker's client, and its archives."""

import contextlib
import io
import socket
import subprocess
import sys
import tarfile
import textwrap
from pathlib import Path

import boto3
from botocore.config import Config
from support import free_port, wait_until


@contextlib.contextmanager
def s3_server():
    """Its client, with the bucket "models", and the environment that points others at it."""
    port = free_port()
    command = [sys.executable, "-m", "moto.server", "--host", "127.0.0.1", "--port", str(port)]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        wait_until(lambda: is_open(port), 90)
        client = boto3.client("s3", endpoint_url=f"http://127.0.0.1:{port}")
        client.create_bucket(Bucket="models")
        yield client, {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}"}
    finally:
        process.kill()
        process.wait()


def is_open(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def runtime(server):
    return boto3.client(
        "sagemaker-runtime", endpoint_url=server.url, config=Config(retries={"max_attempts": 0})
    )


def pack(path, members):
    """Each member is a file's or folder's path, or a file's contents."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w:gz", compresslevel=1) as archive:
        for name, content in members.items():
            if isinstance(content, Path):
                archive.add(content, name)
                continue
            data = content if isinstance(content, bytes) else textwrap.dedent(content).encode()
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return path
