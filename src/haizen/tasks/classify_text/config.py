"""A text classifier's settings."""

from haizen.tasks.common.pairs.config import SequenceClassifierConfig


class ClassifyTextConfig(SequenceClassifierConfig, frozen=True, tag="classify-text"):
    # Its files do not say whether its one score is of a text or of a pair, so each request says.
    also_reranks: bool = False
