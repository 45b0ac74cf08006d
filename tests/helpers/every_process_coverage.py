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


def keep_saving(measurement):
    while True:
        time.sleep(SAVE_SECONDS)
        measurement.save()


# Python reads the .pth files of a virtual environment twice.
if __name__ == "__main__" and "coverage" not in sys.modules:
    import coverage

    measurement = coverage.Coverage(config_file=Path(__file__).parents[2] / "pyproject.toml")
    measurement.start()
    threading.Thread(target=keep_saving, args=(measurement,), daemon=True).start()
    atexit.register(measurement.save)
