"""Bound how often a guarded build disagrees on unseen inputs, and find the least margin that is enough.

Each sample has a gap, by which the reduced build's answer leads, and a shift, which is how much less it leads
by in the reference. The guard misses an input whose gap reaches the margin and whose shift reaches its gap.
Few samples do that, but every sample shows how gaps are spread and how large shifts are, so the chance of a
miss is built up from those two. docs/optimise/guard.md lists what this assumes.
"""

import math

import numpy as np

from haizen.compiler.selection.confidence import lower_bound
from haizen.core.tensors import Array

# A bound is the better of two, which share the 5% chance of being wrong.
_MODEL_CONFIDENCE, _COUNT_CONFIDENCE = 0.96, 0.99
# No bound says that misses are rarer than one in this many times the number of samples.
REACH = 4
_DRAWS = 1000
_FEWEST_CLOSE = 8
_STEPS = 12
# A margin is credited with only this share of its width, which leaves room for the assumptions to be off.
_CREDIT = 0.8


class MissRate:
    """The upper 95% confidence bound on the share of inputs that a guard misses, for any margin."""

    def __init__(self, gaps: Array, shifts: Array, is_wrong: Array) -> None:
        """A gap is infinite if the sample has nothing to rank."""
        order = np.argsort(gaps, kind="stable")
        order = order[np.isfinite(gaps[order])]
        self._count, self._wrong = len(gaps), gaps[is_wrong]
        self._edges = np.concatenate([[0], gaps[order]])
        random = np.random.default_rng(0)
        # Whatever their distribution, n samples cut it into n + 1 parts whose shares are Dirichlet.
        self._shares = random.dirichlet(np.ones(len(gaps) + 1), _DRAWS)[:, : len(order) + 1]
        self._chance, self._scale = _tails(shifts[order], random)

    def at(self, margin: float) -> float:
        margin *= _CREDIT
        missed = int((self._wrong >= margin).sum())
        bound = min(
            self._modelled(margin), 1 - lower_bound(self._count - missed, self._count, _COUNT_CONFIDENCE)
        )
        # The model cannot overrule what was seen.
        return max(bound, missed / self._count, 1 / (REACH * self._count))

    def least_margin(self, allowed: float, most: float) -> float | None:
        """Returns the least margin up to `most` whose bound is at most `allowed`, if there is one."""
        if self.at(0) <= allowed:
            return 0.0
        if self.at(most) > allowed:
            return None
        low, high = 0.0, most
        for _ in range(_STEPS):
            middle = (low + high) / 2
            low, high = (low, middle) if self.at(middle) <= allowed else (middle, high)
        return high

    def _modelled(self, margin: float) -> float:
        """Gaps are taken to lie evenly between two samples' gaps, and those past the last to equal it."""
        starts, stops = self._edges, np.append(self._edges[1:], self._edges[-1])
        is_answered = stops >= margin
        starts, stops, shares = starts[is_answered], stops[is_answered], self._shares[:, is_answered]
        firsts = np.maximum(starts, margin)
        answered = np.divide(stops - firsts, stops - starts, out=np.ones(len(starts)), where=stops > starts)
        widths = np.maximum((stops - firsts) / self._scale, 1e-9)
        passed = self._chance * np.exp(-firsts / self._scale) * -np.expm1(-widths) / widths
        return float(np.quantile((shares * answered * passed).sum(axis=1), _MODEL_CONFIDENCE))


def _tails(shifts: Array, random: np.random.Generator) -> tuple[Array, Array]:
    """Draws the tails that fit these shifts, which are in order of their gaps.

    A shift passes t with the probability `chance * exp(-t / scale)`. Models are often less stable on close
    calls, so the scale is the largest that the closest few, the closer half or the largest shifts suggest.
    """
    half = shifts[: max(len(shifts) // 2, _FEWEST_CLOSE)]
    few = half[: max(math.isqrt(len(shifts)), _FEWEST_CLOSE)]
    sizes = np.sort(np.abs(half))
    largest = sizes[-max(len(sizes) // 4, _FEWEST_CLOSE) - 1 :]
    estimates = [each for each in (np.abs(few), sizes, largest[1:] - largest[:1]) if each.size] or [
        np.ones(1)
    ]
    # The sum of k exponential values is their scale times a Gamma(k) value.
    luck = random.random(_DRAWS).argsort()
    scales = [each.sum() / np.sort(random.gamma(len(each), size=_DRAWS))[luck] for each in estimates]
    against = int((half > 0).sum())
    chance = np.maximum(random.beta(against + 1, len(half) - against + 1, _DRAWS), 0.5)
    return chance[:, None], np.maximum(np.max(scales, axis=0), 1e-12)[:, None]
