"""A masked language model's settings."""

from haizen.tasks.common.text.token_scores import TokenHeadConfig

MASK_INPUT = "haizen_mask_position"  # For each token, 1 at the mask and otherwise 0.


class FillMaskConfig(TokenHeadConfig, frozen=True, kw_only=True, tag="fill-mask"):
    mask_token: str
    vocabulary_size: int
    cleans_up_spaces: bool = False
    # Whether the task's graph takes MASK_INPUT, and scores the vocabulary only at the mask.
    scores_only_the_mask: bool = False
