"""What a count of agreeing samples says about inputs that nobody has seen."""

import functools

import numpy as np


@functools.cache
def lower_bound(agreed: int, judged: int, confidence: float = 0.95) -> float:
    """Returns Clopper and Pearson's bound on the agreement, which assumes only that the samples are typical.

    The usual approximations claim too much when few samples disagree, which is the case that matters.
    """
    if not agreed:
        return 0
    misses = np.arange(judged - agreed + 1)
    log_ways = np.concatenate([[0], np.log((judged - misses[:-1]) / misses[1:]).cumsum()])
    low, high = 0.0, 1.0
    for _ in range(30):
        share = (low + high) / 2
        chance = np.exp(log_ways + (judged - misses) * np.log(share) + misses * np.log1p(-share)).sum()
        low, high = (share, high) if chance < 1 - confidence else (low, share)
    return low
