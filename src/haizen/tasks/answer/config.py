"""The settings of a model that finds a question's answer in a text."""

from haizen.core.predictor import Signature
from haizen.tasks.common.text.token_scores import TokenHeadConfig

MAX_ANSWER_TOKENS = 15  # This is the default of transformers' former pipeline.
_TRAINED_WINDOW = 384
_OUTPUTS = ("start_logits", "end_logits")


class AnswerConfig(TokenHeadConfig, frozen=True, kw_only=True, tag="answer"):
    pass


def span_outputs(graph: Signature) -> tuple[str, str]:
    """Returns the names of the outputs that score each token as the answer's start, and as its end."""
    names = [spec.name for spec in graph.outputs]
    starts, ends = ([name for name in names if word in name.lower()] for word in ("start", "end"))
    if len(starts) == len(ends) == 1:
        return starts[0], ends[0]
    # An exporter that was given no names keeps the model's order.
    return (names[0], names[1]) if len(names) == 2 and not starts and not ends else _OUTPUTS


def window_size(limit: int, frame_size: int, context_size: int) -> int:
    """Returns the tokens in each window. A context that fits the model is read whole.

    Longer ones get the windows that such models are trained on, unless a long question needs more room.
    """
    fits = frame_size + context_size <= limit
    return limit if fits or frame_size > _TRAINED_WINDOW // 3 else min(limit, _TRAINED_WINDOW)
