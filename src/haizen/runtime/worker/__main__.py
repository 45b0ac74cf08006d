"""Arguments: the front's process id, then the descriptors of each lane's socket and of the control socket."""

import socket
import sys

from haizen.host.lifetime import die_with
from haizen.host.memory import collect_garbage_rarely

die_with(int(sys.argv[1]))
collect_garbage_rarely()  # This lasts until the model is loaded.

from haizen.runtime.worker.host import run_worker  # noqa: E402 (not before the worker is tied to the front)

*lanes, control = (socket.socket(fileno=int(descriptor)) for descriptor in sys.argv[2:])
run_worker(control, lanes)
