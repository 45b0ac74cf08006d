"""A Ray cluster of network namespaces. Use it only inside one with no route out, as scenarios do."""

import contextlib
import functools
import os
import secrets
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
from support import wait_until

from haizen.host.lifetime import die_with

HEAD = "10.9.0.1"
ADDRESS = f"{HEAD}:6379"
# Ray takes up to a minute to give a node up, which tests cannot spare.
QUICK_TO_GIVE_UP = {
    "RAY_health_check_initial_delay_ms": "1000",
    "RAY_health_check_period_ms": "1000",
    "RAY_health_check_timeout_ms": "4000",
    "RAY_health_check_failure_threshold": "3",
}


def check_there_is_no_way_out():
    assert [name for name, state in psutil.net_if_stats().items() if state.isup] == ["lo"]


def ip(words, inside=None):
    subprocess.run(
        [*(["nsenter", "-n", "-t", str(inside)] if inside else []), "ip", *words.split()], check=True
    )


class Node:
    """A machine with its own processes, its own haizen folder, and no sight of `hidden`."""

    def __init__(self, cluster, number, arguments, env):
        self.host, self._link = f"10.9.{number}.{2 if number else 1}", f"node{number}"
        self.folder = cluster.folder / str(number)
        self.folder.mkdir()
        self._log = self.folder / "log"
        ray = [sys.executable, "-m", "ray.scripts.scripts", "start", "--block", *arguments]
        ray += [
            f"--node-ip-address={self.host}",
            f"--temp-dir={self.folder}",
            "--object-store-memory=100000000",
        ]
        once_linked = 'read linked && mount -t tmpfs none "$0" && exec "$@"'
        command = ["unshare", "-pfm" + "n" * bool(number), "--mount-proc", "--kill-child"]
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                [*command, "sh", "-c", once_linked, cluster.hidden, *ray],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                cwd=self.folder,
                env=os.environ | {"HAIZEN_HOME": f"{self.folder}/home", "TMPDIR": str(self.folder)} | env,
                preexec_fn=functools.partial(die_with, os.getpid()),
            )
        pid = self._process.pid
        wait_until(psutil.Process(pid).children)
        if number:
            ip(f"link add {self._link} type veth peer name eth0 netns {pid}")
            ip(f"address add 10.9.{number}.1/24 dev {self._link}")
            ip(f"link set {self._link} up")
            for words in ("link set lo up", f"address add {self.host}/24 dev eth0", "link set eth0 up"):
                ip(words, inside=pid)
            ip(f"route add 10.9.0.0/16 via 10.9.{number}.1 src {self.host}", inside=pid)
        self._process.stdin.write(b"\n")
        self._process.stdin.close()

    def wait(self):
        def has_started():
            logs = self._log, *self.folder.glob("session_latest/logs/raylet.*")
            assert self._process.poll() is None, "".join(each.read_text()[:3000] for each in logs)
            return "Ray runtime started" in self._log.read_text()

        wait_until(has_started, 240, lasts=True)
        return self

    def workers(self):
        found = []
        for process in psutil.Process(self._process.pid).children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                found += [process] * ("haizen.runtime.worker" in process.cmdline())
        return found

    def kill(self):
        self._process.kill()
        self._process.wait()

    def cut_off(self):
        ip(f"link set {self._link} down")

    def connect_again(self):
        ip(f"link set {self._link} up")


class Cluster:
    """Its head has no CPU, and shares the caller's network, which routes between the nodes."""

    def __init__(self, hidden, settings=QUICK_TO_GIVE_UP):
        self.hidden, self._settings, self._stack = str(hidden), settings, contextlib.ExitStack()
        self._count = 0

    def __enter__(self):
        check_there_is_no_way_out()
        os.environ["PATH"] += ":/usr/sbin:/sbin"
        os.environ |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        os.environ |= {"RAY_USAGE_STATS_ENABLED": "0", "PYTHONUNBUFFERED": "1", "RAY_worker_niceness": "0"}
        # Short, for the sake of Ray's unix sockets.
        self.folder = Path(self._stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))
        ip(f"address add {HEAD}/32 dev lo")
        Path("/proc/sys/net/ipv4/ip_forward").write_text("1")
        self.head = self._start(["--head", "--num-cpus=0", "--include-dashboard=false"], self._settings)
        return self

    def add(self, *arguments, **env):
        """One at a time: a node gives up if its agents take long to start."""
        return self._start(
            [f"--address={ADDRESS}", "--num-cpus=1", *arguments], env | {"NODE": str(self._count)}
        )

    def _start(self, arguments, env):
        node = Node(self, self._count, arguments, env)
        self._count += 1
        self._stack.callback(node.kill)
        return node.wait()

    def __exit__(self, *_):
        self._stack.close()
