"""A reranker's settings."""

from haizen.tasks.common.pairs.config import SequenceClassifierConfig


class RerankConfig(SequenceClassifierConfig, frozen=True, tag="rerank"):
    """The text's prefix goes before the query. The one class has a sigmoid, unless the graph ends in one."""
