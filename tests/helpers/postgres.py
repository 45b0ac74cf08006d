"""A real PostgreSQL in a scratch folder, and a way to cut a client off from it."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import threading
from pathlib import Path
from urllib.parse import quote

from support import free_port, library, need, wait_until

PASSWORD = "s3cret@of/the database"
_USER = "haizen"


class Postgres:
    """As root it runs as `nobody`, so start it before entering a user namespace."""

    def __init__(self, unix_socket_only=False):
        self._psycopg = library("psycopg")
        found = sorted(Path("/usr/lib/postgresql").glob("*/bin/postgres"))
        need(found, "Debian's postgresql is not installed")
        self._programs, self._is_local, self.port = found[-1].parent, unix_socket_only, free_port()
        self._as = {"user": "nobody", "group": "nogroup", "extra_groups": []} if os.getuid() == 0 else {}

    def __enter__(self):
        self._folder = Path(tempfile.mkdtemp(prefix="postgres-"))  # Only its owner can enter pytest's.
        self._process = None
        try:
            self._folder.chmod(0o755)
            (self._folder / "password").write_text(PASSWORD)
            for each in (self._folder, self._folder / "password") if self._as else ():
                shutil.chown(each, "nobody")
            flags = ["-D", "data", "-U", _USER, "-A", "scram-sha-256", "--pwfile", "password", "--no-sync"]
            command = [self._programs / "initdb", *flags, "-E", "UTF8", "--no-locale"]
            made = subprocess.run(command, cwd=self._folder, capture_output=True, text=True, **self._as)
            assert made.returncode == 0, made.stderr
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self._folder)

    def url(self, database="postgres", port=None):
        start = f"postgresql://{_USER}:{quote(PASSWORD, safe='')}@"
        if self._is_local:
            return f"{start}/{database}?host={self._folder}&port={self.port}"
        return f"{start}127.0.0.1:{port or self.port}/{database}"

    def start(self):
        hosts = "" if self._is_local else "127.0.0.1"
        command = [self._programs / "postgres", "-D", "data", "-F", "-k", self._folder, "-h", hosts]
        with (self._folder / "log").open("a") as log:
            self._process = subprocess.Popen(
                [*command, "-p", str(self.port)], cwd=self._folder, stdout=log, stderr=log, **self._as
            )
        wait_until(self._answers, seconds=120)

    def _answers(self):
        assert self._process.poll() is None, (self._folder / "log").read_text()
        with contextlib.suppress(self._psycopg.OperationalError):
            return self.rows("SELECT 1")

    def stop(self):
        if self._process:
            self._process.send_signal(signal.SIGINT)  # It does not wait for its clients.
            self._process.wait()

    def run(self, program, *arguments):
        finished = subprocess.run([self._programs / program, *arguments], capture_output=True, text=True)
        assert finished.returncode == 0, finished.stderr

    def rows(self, statement, *values, database="postgres"):
        with self._psycopg.connect(self.url(database), autocommit=True) as connection:
            cursor = connection.execute(statement, values or None)
            return cursor.fetchall() if cursor.description else None


@contextlib.contextmanager
def postgres(unix_socket_only=False):
    """Yields the URL of an empty database. A unix socket reaches it from any network namespace."""
    with Postgres(unix_socket_only) as running:
        yield running.url()


class Cable:
    """A relay on loopback. While it is cut, what is sent vanishes, and neither end is told."""

    def __init__(self, port):
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port, self._far_port, self._is_cut = self._listener.getsockname()[1], port, False

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_):
        with self._listener:
            self._listener.shutdown(socket.SHUT_RDWR)

    @contextlib.contextmanager
    def cut(self):
        self._is_cut = True
        try:
            yield
        finally:
            self._is_cut = False

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._relay, args=self._listener.accept()[:1], daemon=True).start()

    def _relay(self, near):
        with (
            contextlib.suppress(OSError),
            near,
            socket.create_connection(("127.0.0.1", self._far_port)) as far,
        ):
            (back := threading.Thread(target=self._carry, args=(far, near), daemon=True)).start()
            self._carry(near, far)
            back.join()

    def _carry(self, source, destination):
        has_lost_some = False
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                if not (has_lost_some := has_lost_some or self._is_cut):
                    destination.sendall(data)
        with contextlib.suppress(OSError):
            destination.shutdown(socket.SHUT_RDWR)
