"""BART's sequence classifier, in a form whose export can be shown to keep its rows apart.

transformers picks the states of a whole batch's end tokens with one boolean index and reshapes them, which
needs as many end tokens in every row. A text that spells one would take another row's state.
"""

from typing import Any

import torch


def with_rows_apart(model: Any) -> Any:
    return _BartClassifier(model) if type(model).__name__ == "BartForSequenceClassification" else model


class _BartClassifier(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, classifier: Any) -> None:
        super().__init__()
        self.classifier = classifier

    def forward(self, input_ids: Any, attention_mask: Any = None, return_dict: bool = True) -> dict[str, Any]:
        config = self.classifier.config
        # transformers shifts the tokens by assigning to a slice, which is exported as a scatter.
        start = torch.full_like(input_ids[:, :1], config.decoder_start_token_id)
        shifted = torch.cat([start, input_ids[:, :-1]], dim=1)
        bart = self.classifier.model
        states = bart(input_ids, attention_mask, decoder_input_ids=shifted, use_cache=False)[0]
        positions = torch.arange(input_ids.shape[1])
        last = (positions * (input_ids == config.eos_token_id)).amax(dim=1, keepdim=True)
        pooled = torch.where((positions == last).unsqueeze(-1), states, 0.0).sum(dim=1)
        return {"logits": self.classifier.classification_head(pooled)}
