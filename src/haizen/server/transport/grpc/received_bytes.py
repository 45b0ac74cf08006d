"""Reads from Linux how many bytes gRPC's connections have received. Python cannot set gRPC's quota."""

import contextlib
import os
import socket
import stat
import struct
import sys
from urllib.parse import unquote

from haizen.server.transport.connection_limiter import CONNECTION_LIMITER

_RECEIVED = struct.Struct("128x Q")  # tcpi_bytes_received, in Linux's tcp_info.


def bytes_received(port: int) -> dict[tuple[str, int], int]:
    """Returns the total bytes that each connection to the port has received, by its peer's address."""
    received: dict[tuple[str, int], int] = {}
    listed = os.listdir("/proc/self/fd") if sys.platform == "linux" else []  # noqa: PTH208
    for descriptor in set(map(int, listed)) - CONNECTION_LIMITER.clients.keys():
        with contextlib.suppress(OSError, struct.error):
            if not stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                continue  # Closing a copy of a file's descriptor would drop its locks.
            # The socket is duplicated, since gRPC's threads may close and reuse the original descriptor at
            # any time.
            with socket.fromfd(descriptor, socket.AF_INET6, socket.SOCK_STREAM) as copy:
                if copy.getsockname()[1:2] == (port,):
                    host, its_port = copy.getpeername()[:2]
                    info = copy.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _RECEIVED.size)
                    (received[host.removeprefix("::ffff:"), its_port],) = _RECEIVED.unpack(info)
    return received


def address_of(peer: str) -> tuple[str, int]:
    """Returns the host and port in gRPC's name for a peer, such as `ipv4:127.0.0.1:5000`."""
    host, _, port = unquote(peer).partition(":")[2].rpartition(":")
    return host.strip("[]"), int(port) if port.isdigit() else 0
