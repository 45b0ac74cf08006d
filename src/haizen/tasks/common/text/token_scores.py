"""What the tasks that score each token of a text share."""

import numpy as np

from haizen.core.tensors import Array, Tensors
from haizen.tasks.common.features import Features, of_tokens
from haizen.tasks.common.text.config import TextSettings
from haizen.tasks.config import TaskConfig


class TokenHeadConfig(TaskConfig, frozen=True, kw_only=True):
    text: TextSettings
    gives_probabilities: bool = False  # Whether the graph was exported with its softmax.

    def logits_of(self, output: Array) -> Array:
        """Returns a float32 copy of some of the graph's output, as logits."""
        values = output.astype(np.float32)
        return np.log(np.maximum(values, 1e-30)) if self.gives_probabilities else values


def features_of_windows(feeds: Tensors) -> Features:
    return of_tokens(feeds["input_ids"][feeds["attention_mask"] != 0])
