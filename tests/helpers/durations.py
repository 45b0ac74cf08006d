"""A pytest plugin that records how long tests take, and uses that to order the files and to choose --quick.

durations.json gives the seconds of each test function that takes one or more, with all of its cases. A file's
other tests, and the fixtures that its tests share, are summed under the empty name.
"""

import json
import time
from collections import Counter, defaultdict
from pathlib import Path

import pytest

RECORD = Path(__file__).parents[1] / "durations.json"
# This is the sum over the three processes of a two-core machine. Installing and collecting come on top.
QUICK_SECONDS = 3 * 260
_UNRECORDED_FILE = {"": 30}


def function_of(nodeid):
    file, _, name = nodeid.partition("::")
    return file, name.partition("[")[0]


def seconds_of(file, names, recorded):
    known = recorded.get(file, _UNRECORDED_FILE)
    return sum(known.get(name, 0) for name in ("", *names))


def left_out_of_quick(functions, recorded, budget):
    """The slowest functions, until the others fit the budget. Every file keeps its quickest one.

    `functions` gives the names of each file's tests.
    """
    excess = sum(seconds_of(file, names, recorded) for file, names in functions.items()) - budget
    candidates = []
    for file, names in functions.items():
        candidates += sorted((recorded.get(file, {}).get(name, 0), file, name) for name in names)[1:]
    left_out = set()
    for seconds, file, name in sorted(candidates, reverse=True):
        if excess > 0 and seconds:
            left_out.add((file, name))
            excess -= seconds
    return left_out


def _functions_of(items):
    functions = defaultdict(set)
    for file, name in (function_of(item.nodeid) for item in items):
        functions[file].add(name)
    return functions


class Durations:
    def __init__(self):
        self._recorded = json.loads(RECORD.read_text())
        self._measured = defaultdict(Counter)
        self._shared_seconds = 0

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, config, items):
        if config.getoption("--quick"):
            fast = [item for item in items if not item.get_closest_marker("slow")]
            left_out = left_out_of_quick(_functions_of(fast), self._recorded, QUICK_SECONDS)
            kept = dict.fromkeys(item for item in fast if function_of(item.nodeid) not in left_out)
            config.hook.pytest_deselected(items=[item for item in items if item not in kept])
            items[:] = kept
        # The slowest files go first, so that the test processes end together.
        seconds = {
            file: seconds_of(file, names, self._recorded) for file, names in _functions_of(items).items()
        }
        items.sort(key=lambda item: -seconds[function_of(item.nodeid)[0]])

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef):
        started = time.monotonic()
        try:
            return (yield)
        finally:
            self._shared_seconds += (time.monotonic() - started) * (fixturedef.scope != "function")

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self):
        report = yield
        report.shared_seconds, self._shared_seconds = self._shared_seconds, 0
        return report

    def pytest_runtest_logreport(self, report):
        file, name = function_of(report.nodeid)
        shared = getattr(report, "shared_seconds", 0)  # The report of a crashed process has none.
        self._measured[file].update({"": shared, name: report.duration - shared})

    def pytest_sessionfinish(self, session):
        config = session.config
        if config.getoption("--record-durations") and not hasattr(config, "workerinput"):
            files = self._recorded | {file: rounded(each) for file, each in self._measured.items()}
            files = {file: each for file, each in files.items() if (config.rootpath / file).exists()}
            RECORD.write_text(json.dumps(files, indent=1, sort_keys=True) + "\n")


def rounded(measured):
    named = {name: round(seconds) for name, seconds in measured.items() if name and seconds >= 1}
    return named | {"": round(sum(seconds for name, seconds in measured.items() if name not in named))}
