"""Work on each of a request's instances, so that an error names the one at fault."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from haizen.core.errors import HaizenError
from haizen.serialization.progress import report_progress

T = TypeVar("T")

_AT_ONCE = 128


def each_instance(items: Sequence[Any], work: Callable[[Any], T]) -> list[T]:
    results = []
    for position, item in enumerate(items):
        if position % _AT_ONCE == _AT_ONCE - 1:
            report_progress()
        try:
            results.append(work(item))
        except HaizenError as error:
            raise error.at_instance(position, len(items)) from None
    return results
