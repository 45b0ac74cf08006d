"""Notices tell a client what was done to its input, such as that a text was cut.

A notice has a name and a value, as "truncated" and "256 tokens". In a call of several instances, the value
ends with the positions of those that it concerns, counted from 0: "256 tokens; instances=0,2-5".
"""

import itertools
from collections.abc import Iterable, Mapping, Sequence

_INSTANCES = "; instances="
# This stands for values that differ, because listing them all could make a header too long for proxies.
_SEVERAL = "several"


def joined(each: Sequence[Mapping[str, str]]) -> dict[str, str]:
    """Combines the notices of each instance, given in order, into the notices of the whole call."""
    if len(each) == 1:
        return dict(each[0])
    found = {}
    for name in dict.fromkeys(itertools.chain.from_iterable(each)):
        positions = [position for position, notices in enumerate(each) if name in notices]
        values = {each[position][name] for position in positions}
        found[name] = f"{values.pop() if len(values) == 1 else _SEVERAL}{_INSTANCES}{_ranges(positions)}"
    return found


def split(notices: Mapping[str, str], count: int) -> list[dict[str, str]]:
    """Returns the notices of each of a call's `count` instances. A notice with no positions concerns all."""
    each: list[dict[str, str]] = [{} for _ in range(count)]
    for name, notice in notices.items():
        value, _, listed = notice.partition(_INSTANCES)
        for position in _positions(listed) if listed else range(count):
            each[position][name] = value
    return each


def without_instances(notices: Mapping[str, str]) -> dict[str, str]:
    """Drops the positions, for a caller that counts instances differently, as a pipeline and its step do."""
    return {name: notice.partition(_INSTANCES)[0] for name, notice in notices.items()}


def _ranges(positions: Sequence[int]) -> str:
    runs = ([position for _, position in run] for _, run in itertools.groupby(enumerate(positions), _offset))
    return ",".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)


def _offset(numbered: tuple[int, int]) -> int:
    return numbered[1] - numbered[0]


def _positions(listed: str) -> Iterable[int]:
    for run in listed.split(","):
        first, _, last = run.partition("-")
        yield from range(int(first), int(last or first) + 1)
