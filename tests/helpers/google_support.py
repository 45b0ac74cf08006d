"""Google Cloud Storage as a server on loopback."""

import contextlib
import subprocess
import sys

from aws_support import is_open
from google.auth.credentials import AnonymousCredentials
from google.cloud import storage
from support import free_port, wait_until


@contextlib.contextmanager
def gcs_server():
    """The bucket "models", and the environment that points others at it."""
    port = free_port()
    flags = ["--host", "127.0.0.1", "--port", str(port), "--in-memory", "--default-bucket", "models"]
    command = [sys.executable, "-m", "gcp_storage_emulator", "start", *flags]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            wait_until(lambda: is_open(port), 90)
            url = f"http://127.0.0.1:{port}"
            client = storage.Client("test", AnonymousCredentials(), client_options={"api_endpoint": url})
            yield client.bucket("models"), {"STORAGE_EMULATOR_HOST": url}
        finally:
            process.kill()
