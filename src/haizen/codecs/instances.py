"""Work on each of a request's instances, so that an error names the one at fault."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from haizen.core.errors import HaizenError

T = TypeVar("T")


def each_instance(items: Sequence[Any], work: Callable[[Any], T]) -> list[T]:
    results = []
    for position, item in enumerate(items):
        try:
            results.append(work(item))
        except HaizenError as error:
            raise error.at_instance(position, len(items)) from None
    return results
