"""A systemd unit that runs a group as this user, with this Python."""

import getpass
import re
import sys
from pathlib import Path

from haizen.core.errors import SetupError
from haizen.host.files import home_folder


def unit_for(group_file: Path, device: str) -> str:
    command = (sys.executable, "-P", "-m", "haizen", "edge", str(group_file))
    # The unit does not wait for the network to be online, since the spool holds results until it is.
    return f"""\
[Unit]
Description=haizen edge: {device}
After=network.target
StartLimitIntervalSec=0

[Service]
User={getpass.getuser()}
Environment={_quoted(f"HAIZEN_HOME={home_folder()}")}
EnvironmentFile=-/etc/default/haizen-edge
ExecStart={" ".join(_quoted(word).replace("$", "$$") for word in command)}
Restart=always
RestartSec=5
KillMode=mixed
OOMPolicy=continue
TimeoutStopSec=30

[Install]
WantedBy=multi-user.target
"""


def _quoted(word: str) -> str:
    if not word.isprintable():
        raise SetupError(f"a unit cannot name {word!r}, which has a control character")
    return '"{}"'.format(re.sub(r'["\\]', r"\\\g<0>", word).replace("%", "%%"))
