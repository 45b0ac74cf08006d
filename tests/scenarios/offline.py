"""In a new network namespace: bring loopback up, see that it is all there is, and run a scenario."""

import fcntl
import runpy
import socket
import struct
import sys
from pathlib import Path

import psutil

SET_FLAGS, UP_AND_RUNNING = 0x8914, 0x41

with socket.socket() as handle:
    fcntl.ioctl(handle, SET_FLAGS, struct.pack("16sH22x", b"lo", UP_AND_RUNNING))
assert [name for name, state in psutil.net_if_stats().items() if state.isup] == ["lo"]
here = Path(__file__).parent
sys.path[0] = str(here.parent / "helpers")
sys.argv = sys.argv[1:]
runpy.run_path(str(here / sys.argv[0]), run_name="__main__")
print("done")
