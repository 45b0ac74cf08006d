"""An instance once its task has prepared it. It is apart from `base`, which `common` may not import."""

from collections.abc import Callable
from typing import Any, NamedTuple

from haizen.core.tensors import Array, Tensors


class ApproximateFeeds(dict[str, Array]):
    """Feeds from a fast decoder. A guard that runs their instance again takes the `exact` ones."""

    def __init__(self, feeds: Tensors, exact: Callable[[], Tensors]) -> None:
        super().__init__(feeds)
        self.exact = exact


class Prepared(NamedTuple):
    feeds: Tensors
    # Whatever else `present` needs, such as offsets, windows or a picture's size. It never leaves the
    # process, and builds are checked without it.
    context: Any = None
    tokens: int = 0  # How many tokens of text the model reads for the instance, which some APIs report.
