"""An NLI model's settings."""

from haizen.tasks.common.pairs.config import SequenceClassifierConfig

DEFAULT_TEMPLATE = "This example is {}."


class ZeroShotConfig(SequenceClassifierConfig, frozen=True, tag="zero-shot"):
    entailment: int  # Which of the model's own classes means entailment.
    # Labels are compared by their logits, which a graph that ends in a softmax or its logarithm has lost.
    has_logits: bool = True
