"""How texts are divided into runs for a graph that skips its padding."""

from types import SimpleNamespace

import numpy as np
import pytest

from haizen.runtime.engines.packing import Packer


def instance(number, lengths):
    mask = (np.arange(max(lengths)) < np.array(lengths)[:, None]).astype(np.int64)
    return {"input_ids": mask * (100 * number + 1 + np.arange(len(mask)))[:, None], "attention_mask": mask}


def runs_of(instances, max_batch=32, run_tokens=64):
    """Returns the lengths in each run, and checks that each instance gets its own rows back."""
    runs = []

    def run(feeds, alone):
        runs.append(feeds["attention_mask"].sum(axis=1).tolist())
        assert feeds["attention_mask"].shape[1] == max(runs[-1])
        return {"first": feeds["input_ids"][:, 0]}

    padding = {"input_ids": 0, "attention_mask": 0}
    packer = Packer(SimpleNamespace(buckets=[], run=run), max_batch, padding, True, run_tokens)
    feeds = [instance(number, lengths) for number, lengths in enumerate(instances)]
    groups = list(packer.groups(feeds))
    assert sorted(position for group in groups for position in group) == list(range(len(feeds)))
    for group in groups:
        for position, found in zip(group, packer.run([feeds[each] for each in group], False), strict=True):
            assert found["first"].tolist() == feeds[position]["input_ids"][:, 0].tolist()
    return sorted(runs)


@pytest.mark.parametrize(
    ("instances", "limits", "runs"),
    [
        ([[20], [3], [30], [9], [31]], {}, [[3, 9, 20, 30], [31]]),
        ([[5], [200], [6], [65]], {}, [[5, 6], [65], [200]]),
        ([[5], [6], [7]], {"max_batch": 2}, [[5, 6], [7]]),
        # The budget has room for all, but attention would pad the short ones to 200.
        ([[5], [200], [6], [190]], {"run_tokens": 512}, [[5, 6], [190, 200]]),
        ([[8, 4], [6], [9, 9, 2]], {}, [[6, 8, 4, 9, 9, 2]]),
        ([[40, 3, 50, 4], [6]], {}, [[3, 4, 40], [6], [50]]),
    ],
)
def test_runs(instances, limits, runs):
    assert runs_of(instances, **limits) == runs


def test_any_texts_keep_to_the_limits():
    random = np.random.default_rng(0)
    for _ in range(50):
        instances = [random.integers(1, 90, random.integers(1, 7)).tolist() for _ in range(8)]
        for run in runs_of(instances, max_batch=4, run_tokens=128):
            assert len(run) == 1 or (len(run) <= 4 and sum(run) <= 128)
