"""Share an endpoint's requests between its deployments."""

import bisect
import hashlib
import itertools
from collections.abc import Mapping

from haizen.core.messages import Headers, header
from haizen.server.scheduler.deployment import Deployment

_GOLDEN_RATIO = 0.6180339887498949


class EvenSpread:
    """Gives numbers from 0 to 1 with no short cycle, so evenly that shares are nearly exact within 100."""

    def __init__(self) -> None:
        self._last = 0.0

    def next(self) -> float:
        self._last = (self._last + _GOLDEN_RATIO) % 1
        return self._last


class Split:
    """Orders the versions on one scale, so that raising the newest one's weight moves no client back."""

    def __init__(self, weights: Mapping[Deployment, float], sticky: str) -> None:
        self._deployments = sorted((each for each in weights if weights[each]), key=lambda each: each.number)
        total = sum(weights.values())
        self._ends = list(itertools.accumulate(weights[each] / total for each in self._deployments))[:-1]
        self._sticky = sticky.lower().encode()
        # Without a salt, every endpoint's canary would get the same clients.
        self._salt = self._deployments[0].name.encode() + b"\0"
        self._spread = EvenSpread()

    def choose(self, headers: Headers) -> Deployment:
        if self._sticky and (value := header(headers, self._sticky)):
            place = int.from_bytes(hashlib.blake2b(self._salt + value, digest_size=6).digest()) / 2**48
        else:
            place = self._spread.next()
        return self._deployments[bisect.bisect(self._ends, place)]
