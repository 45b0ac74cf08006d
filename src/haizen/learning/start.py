"""Choose what a worker learns. It is imported by every worker, so all else waits until it is needed."""

from collections.abc import Callable

from haizen.core.predictor import Description, Predictor
from haizen.core.settings import Learning


def learning_from_traffic(
    predictor: Predictor, settings: Learning, tell: Callable[[Description], None]
) -> Predictor:
    return predictor
