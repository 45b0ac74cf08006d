"""Measures coverage in each Python process of the tests. `scripts/test --coverage` sees that each runs it.

Servers and workers end by SIGKILL, so coverage's own support for subprocesses would lose what they ran.
A thread saves it as they go.
"""

import atexit
import os
import sys
import threading
import time
from pathlib import Path

IS_MEASURING = "HAIZEN_TEST_COVERAGE" in os.environ
SAVE_SECONDS = 0.5
_saving = threading.Lock()


def keep_saving(measurement):
    while True:
        time.sleep(SAVE_SECONDS)
        with _saving:
            measurement.save()


def save_for_the_last_time(measurement):
    _saving.acquire()  # It is never released, so that the thread does not save while Python shuts down.
    measurement.stop()
    measurement.save()


# Python reads the .pth files of a virtual environment twice.
if __name__ == "__main__" and "coverage" not in sys.modules:
    import coverage

    measurement = coverage.Coverage(config_file=Path(__file__).parents[2] / "pyproject.toml")
    measurement.start()
    threading.Thread(target=keep_saving, args=(measurement,), daemon=True).start()
    atexit.register(save_for_the_last_time, measurement)
    os.register_at_fork(after_in_child=lambda: atexit.unregister(save_for_the_last_time))
