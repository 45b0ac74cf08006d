"""An instance whose rows are pairs of texts, padded to one length."""

import numpy as np

from haizen.core.errors import ModelError
from haizen.core.predictor import Signature
from haizen.core.tensors import Array, Tensors
from haizen.tasks.common.classes.config import Classes, scores_output
from haizen.tasks.common.features import Features, of_tokens


class LogitsReader:
    """Reads the logits of all rows as one flat array, which for a single row is what `Classifier` takes."""

    def __init__(self, classes: Classes, graph: Signature) -> None:
        self._output = scores_output([spec.name for spec in graph.outputs])
        self._count = len(classes.labels)

    def __call__(self, feeds: Tensors, outputs: Tensors) -> Tensors:
        logits, rows = outputs[self._output].reshape(-1), len(feeds["input_ids"])
        if self._count and len(logits) != rows * self._count:
            raise ModelError(f"the model gives {len(logits) // rows} scores but has {self._count} labels")
        return {"logits": logits}


def tokens_in(feeds: Tensors) -> int:
    return int(feeds["attention_mask"].sum())


def row_features(feeds: Tensors) -> Features:
    """Describes the first row only, since the rows of one instance share a text."""
    ids = feeds["input_ids"][0][feeds["attention_mask"][0] > 0]
    return of_tokens(ids) | {"pairs": float(len(feeds["input_ids"]))}


def ranking_features(logits: Array) -> Features:
    """A position among a request's own documents or labels means nothing, so only the logits are used."""
    best = np.sort(logits)[-2:]
    return {"best": float(best[-1]), "margin": float(best[-1] - best[0]), "mean": float(logits.mean())}
