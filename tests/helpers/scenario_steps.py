"""A scenario's steps share one costly cluster, and pytest reports each as a test of its own."""

import functools
import json
import re
import sys
import traceback
from pathlib import Path

from support import ROOT

_OUTCOMES = "steps.jsonl"


def step(function):
    """For a scenario whose first argument is its folder. The next step runs even if this one fails."""

    @functools.wraps(function)
    def recorded(*arguments):
        failure = ""
        try:
            function(*arguments)
        except Exception:
            logs = [each.log[-3000:] for each in arguments if hasattr(each, "log")]
            failure = "\n".join([*logs, traceback.format_exc()])
        with Path(sys.argv[1], _OUTCOMES).open("a") as outcomes:
            print(json.dumps([function.__name__, failure]), file=outcomes)

    return recorded


def steps_of(script):
    return re.findall(r"^@step\ndef (\w+)", (ROOT / "tests/scenarios" / script).read_text(), re.MULTILINE)


def failures_in(folder):
    """For each step that ran, its failure, or nothing if it passed."""
    return dict(map(json.loads, (folder / _OUTCOMES).read_text().splitlines()))
