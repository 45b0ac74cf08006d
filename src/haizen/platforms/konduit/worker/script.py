"""A Python step."""

import sys
from typing import Any

from haizen.platforms.konduit.worker.old_numpy import restore_what_numpy_removed
from haizen.runtime.pipelines.scripts import ScriptPredictor


class KonduitScript(ScriptPredictor):
    def __init__(self, python_path: list[str], **script: Any) -> None:
        restore_what_numpy_removed()
        # These paths go last, since they may list the packages of another Python.
        sys.path += [each for each in python_path if each not in sys.path]
        super().__init__(**script)
