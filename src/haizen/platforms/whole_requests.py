"""What the predictors share whose handlers take one whole request at a time."""

from collections.abc import Callable, Sequence
from typing import Any

from haizen.core.errors import Cancelled
from haizen.core.messages import Reply, Request
from haizen.core.predictor import Call


def answer_in_turn(
    calls: Sequence[Call], answer: Callable[[Call, Request], Reply]
) -> list[list[Any] | Exception]:
    def if_still_wanted(call: Call, request: Request) -> Reply:
        if not call.is_wanted():
            raise Cancelled("the client left")
        return answer(call, request)

    return [[if_still_wanted(call, request) for request in call.instances] for call in calls]
