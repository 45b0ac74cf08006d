"""A batch job's process. Its arguments are the front's process id and the descriptor of its socket."""

import socket
import sys

from haizen.host.lifetime import die_with

die_with(int(sys.argv[1]))

from haizen.server.jobs.batch.driver import drive  # noqa: E402 (not before it is tied to the front)

drive(socket.socket(fileno=int(sys.argv[2])))
