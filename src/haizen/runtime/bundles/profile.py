"""A bundle's statistics of its samples, and how far other observations are from them.

A feature's figure is the Kolmogorov-Smirnov distance between the two, less the most that chance would
give two draws of their sizes from one distribution. docs/operate/observability.md explains it for users.
"""

import contextlib
import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import msgspec
import numpy as np
from msgspec import Struct

from haizen.core.tensors import Array
from haizen.tasks.common.features import Features

PROFILE_FILE = "profile.json"
MIN_SAMPLES = 20
_FORMAT = 1
_FALSE_ALARMS = 0.01  # The chance that any feature of a window is above 0 though nothing has changed.
_LEVELS = np.linspace(0.05, 0.95, 10)
# Builds round differently. This slack keeps rounding from moving a value that many samples share to the other
# side of its cut.
_SLACK_OF_THE_RANGE, _SLACK_OF_THE_SIZE = 0.02, 1e-5
# JSON has no infinity or NaN, so this stands for infinity, and its negative for a missing value.
_EXTREME = 1e30


class Quantity(Struct, frozen=True, tag="quantity"):
    cuts: list[float]
    below: list[float]  # The share of the samples under each cut.
    up_to: list[float]  # The share of the samples under or equal to each cut.

    @classmethod
    def of(cls, values: Sequence[float]) -> "Quantity":
        ordered = _ordered(values)
        cuts = np.unique(np.quantile(ordered, _LEVELS))
        below, up_to = (np.searchsorted(ordered, cuts, side) / len(ordered) for side in ("left", "right"))
        return cls(cuts.tolist(), below.tolist(), up_to.tolist())

    def distance(self, values: Sequence[float]) -> tuple[float, int]:
        """Returns the distance of the values from the samples, and how many values it is based on."""
        ordered, cuts = _ordered(values), np.array(self.cuts)
        usual = cuts[np.abs(cuts) < _EXTREME / 1e6]
        slack = _SLACK_OF_THE_RANGE * (np.ptp(usual) if len(usual) else 0) + _SLACK_OF_THE_SIZE * (
            1 + np.abs(cuts)
        )
        lower = np.searchsorted(ordered, cuts - slack, "left") / len(ordered) - self.below
        higher = self.up_to - np.searchsorted(ordered, cuts + slack, "right") / len(ordered)
        return float(max(lower.max(), higher.max())), len(ordered)


class Category(Struct, frozen=True, tag="category"):
    shares: dict[int, float]

    @classmethod
    def of(cls, values: Sequence[float]) -> "Category":
        return cls({int(value): count / len(values) for value, count in sorted(Counter(values).items())})

    def distance(self, values: Sequence[float]) -> tuple[float, int]:
        """Returns the distance of the values from the samples, and how many values it is based on.

        Half of the values order the categories, commonest first, and the other half is measured. If the same
        values chose the order, chance alone would show a gap in any model with 1,000 classes.
        """
        order, judged = Counter(values[::2]).most_common(), Counter(values[1::2])
        count = len(values) // 2
        gaps = np.cumsum([judged[value] / count - self.shares.get(int(value), 0) for value, _ in order])
        return float(np.abs(gaps).max()), count


def _ordered(values: Sequence[float]) -> Array:
    return np.sort(np.nan_to_num(np.array(values, np.float64), nan=-_EXTREME).clip(-_EXTREME, _EXTREME))


class Summary(Struct, frozen=True):
    """The distribution of each feature, for either the inputs or the predictions."""

    samples: int
    features: dict[str, Quantity | Category]

    @classmethod
    def of(cls, samples: Sequence[Features]) -> "Summary":
        features: dict[str, Quantity | Category] = {}
        for name, first in samples[0].items():
            if all(name in each for each in samples):
                kind = Category if isinstance(first, int) else Quantity
                features[name] = kind.of([each[name] for each in samples])
        return cls(len(samples), features)

    def drift_of(self, observed: Sequence[Features]) -> dict[str, float]:
        figures = {}
        for name, feature in self.features.items():
            values = [each[name] for each in observed if name in each]
            if len(values) >= MIN_SAMPLES:
                distance, count = feature.distance(values)
                figures[name] = round(max(distance - self._chance(count), 0.0), 4)
        return figures

    def _chance(self, count: int) -> float:
        """The two-sample test's critical value, with the false alarms shared among the features."""
        return math.sqrt(
            math.log(2 * len(self.features) / _FALSE_ALARMS) / 2 * (1 / self.samples + 1 / count)
        )


class Profile(Struct, frozen=True):
    format: int
    inputs: Summary
    predictions: Summary


def write_profile(folder: Path, inputs: Sequence[Features], predictions: Sequence[Features]) -> str:
    """Writes the profile if there are enough samples, and returns a note for the report."""
    if (count := min(len(inputs), len(predictions))) < MIN_SAMPLES:
        return f"There will be no drift figure: that needs {MIN_SAMPLES} samples, and {count} could be used."
    profile = Profile(_FORMAT, Summary.of(inputs), Summary.of(predictions))
    (folder / PROFILE_FILE).write_bytes(msgspec.json.encode(profile))
    return f"The bundle holds statistics of {len(inputs)} samples, against which a server measures drift."


def read_profile(folder: Path) -> Profile | None:
    """Returns None if the bundle has no profile that this release can read.

    Such a bundle still serves, but without drift figures.
    """
    with contextlib.suppress(OSError, msgspec.DecodeError):
        profile = msgspec.json.decode((folder / PROFILE_FILE).read_bytes(), type=Profile)
        return profile if profile.format == _FORMAT else None
    return None
