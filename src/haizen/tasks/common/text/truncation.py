"""What a request says of a text that is too long, and how a pair shares the model's tokens."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from haizen.core.errors import BadInput
from haizen.core.task_schema import BOOLEAN, RequestParameter
from haizen.tasks.common.parameters import is_on, one_of

# These are transformers' names for which text of a pair is cut.
Strategy = Literal["longest_first", "only_first"]
_DIRECTIONS = ("right", "left")

TRUNCATION_PARAMETERS = (
    RequestParameter(
        "truncate",
        "Whether a text that is too long is cut. If not, it is refused",
        BOOLEAN | {"default": True},
    ),
    RequestParameter(
        "truncation_direction",
        "Which end of a text that is too long is cut off",
        {"type": "string", "enum": list(_DIRECTIONS), "default": "right"},
    ),
)


class Truncation(NamedTuple):
    is_allowed: bool = True
    keeps_the_end: bool = False

    def cut(self, ids: list[int], count: int) -> list[int]:
        return ids[max(len(ids) - count, 0) :] if self.keeps_the_end else ids[:count]

    def report(self, subject: str, limit: int, notices: dict[str, str]) -> None:
        """Tells the client that `subject` is over the limit, by a notice or by refusing it."""
        if not self.is_allowed:
            raise BadInput(
                f"{subject} is longer than the model's limit of {limit} tokens, and `truncate` is false"
            )
        notices["truncated"] = f"{limit} tokens"


_USUAL = Truncation()


def truncation(parameters: Mapping[str, Any]) -> Truncation:
    if not parameters:
        return _USUAL
    direction = one_of(parameters, "truncation_direction", _DIRECTIONS)
    return Truncation(is_on(parameters, "truncate", default=True), direction == "left")


def shares(first: int, second: int, room: int, strategy: Strategy) -> tuple[int, int]:
    """Returns how many tokens of each text are kept, as the tokenizers library decides it, when two texts of
    these lengths do not fit in `room`.
    """
    if strategy == "only_first":
        return room - second, second
    shorter = min(first, second, room // 2)
    return (room - shorter, shorter) if first > second else (shorter, room - shorter)
