"""Hypothesis as CI needs it: the same examples in every run, and nothing written into the tree."""

import os
import tempfile

from hypothesis import HealthCheck, configuration, settings

_SCRATCH = tempfile.TemporaryDirectory()
configuration.set_hypothesis_home_dir(_SCRATCH.name)
# With a factor, a run tries that many times more examples, and new ones each time.
_FACTOR = int(os.environ.get("HAIZEN_TEST_EXAMPLES", "0"))


def seeded(examples):
    return settings(
        max_examples=examples * (_FACTOR or 1),
        derandomize=not _FACTOR,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
        report_multiple_bugs=False,
    )
