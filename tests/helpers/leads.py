"""The contract of `Task.lead`, on which a guard's promise rests."""

import numpy as np


def assert_the_lead_tells_agreement(task, reference):
    """Under noise of every size, an answer must agree exactly when it still leads in the reference."""
    random, verdicts, kept = np.random.default_rng(0), set(), task.comparator.kept
    for size in np.geomspace(1e-5, 10, 100):
        found = kept({name: each + random.normal(0, size, each.shape) for name, each in reference.items()})
        verdicts.add(agrees := bool(task.agrees(found, kept(reference))))
        assert (task.lead(kept(reference), found) > 0) == agrees
        assert task.lead(found, found) > 0
    assert task.ranks and verdicts == {True, False}
