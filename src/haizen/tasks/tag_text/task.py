"""Text in, entities with their places out."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from haizen.core.errors import ModelError
from haizen.core.predictor import Signature
from haizen.core.task_schema import (
    COUNT_OUTPUT,
    INTEGER,
    NUMBER,
    STRING,
    ModelFacts,
    RequestParameter,
    TaskSchema,
    array_of,
    object_of,
    strings,
)
from haizen.core.tensors import Array, Tensors, TensorSpec
from haizen.tasks.base import Prepared, Task
from haizen.tasks.common.classes.config import scores_output
from haizen.tasks.common.classes.leads import top_lead
from haizen.tasks.common.classes.scores import activated, checked_softmax
from haizen.tasks.common.features import Features
from haizen.tasks.common.parameters import list_of_texts, one_of, whole_number
from haizen.tasks.common.text.token_scores import features_of_windows
from haizen.tasks.common.text.windows import (
    LONG_BYTES,
    Tokenized,
    WindowEncoder,
    windows_over,
    without_spaces,
)
from haizen.tasks.comparator import Comparator
from haizen.tasks.compiling import TaskCompiler
from haizen.tasks.tag_text.config import TagTextConfig
from haizen.tasks.tag_text.entities import STRATEGIES, Grouping, Strategy
from haizen.tasks.tag_text.scheme import OUTSIDE, Scheme

# This is the default of Hugging Face's hosted API. The strategies that label whole words find words by spaces
# in all but BERT's tokenizers, so they would take in punctuation, or a whole sentence of Chinese.
_DEFAULT_STRATEGY: Strategy = "simple"

ENTITIES = TaskSchema(
    array_of(object_of(label=STRING, score=NUMBER, text=STRING, start=INTEGER, end=INTEGER)),
    (
        strings("label", 2),
        TensorSpec("score", "float32", (None, None)),
        strings("text", 2),
        TensorSpec("start", "int64", (None, None)),
        TensorSpec("end", "int64", (None, None)),
        COUNT_OUTPUT,
    ),
    (
        RequestParameter(
            "aggregation_strategy",
            "How tokens are grouped: not at all, by their own labels, or by one label for each word",
            STRING | {"enum": list(STRATEGIES), "default": _DEFAULT_STRATEGY},
        ),
        RequestParameter(
            "stride", "How many tokens the windows of a long text share", INTEGER | {"minimum": 0}
        ),
        RequestParameter("ignore_labels", "The labels to leave out; by default, O", array_of(STRING)),
    ),
)


class _EntityComparator(Comparator):
    def __init__(self, labels: tuple[str, ...]) -> None:
        self._is_an_entity = np.array(labels) != OUTSIDE

    def has_an_answer(self, expected: Tensors) -> bool:
        return bool(self._is_an_entity[expected["logits"].argmax(axis=1)].any())


class TagText(Task[TagTextConfig]):
    config_type = TagTextConfig
    signature = Signature("tag-text", "text", "entities", schema=ENTITIES)
    agreement = "the same label on every token"
    has_several_rows = ranks = True
    long_bytes = LONG_BYTES

    def __init__(self, config: TagTextConfig, graph: Signature, folder: Path) -> None:
        super().__init__(config, graph, folder)
        self._encoder = WindowEncoder(config.text, graph, folder)
        self._output = scores_output([spec.name for spec in graph.outputs])
        self._scheme = Scheme(config.labels)
        self.padding, self.comparator = self._encoder.padding, _EntityComparator(config.labels)
        self.facts = ModelFacts(config.text.max_tokens, config.labels)
        probe, tokenizer = self._encoder.tokenize("a"), self._encoder.tokenizer
        self._before, self._frame_size = probe.position, probe.frame_size
        self._marks_subwords = bool(getattr(tokenizer.model, "continuing_subword_prefix", None))
        self._unknown = tokenizer.token_to_id(getattr(tokenizer.model, "unk_token", None) or "<unk>")

    @staticmethod
    def compiler() -> TaskCompiler[Any]:
        from haizen.tasks.tag_text.compiling import TagTextCompiler

        return TagTextCompiler()

    def prepare(self, instance: str, parameters: Mapping[str, Any], notices: dict[str, str]) -> Prepared:
        strategy = one_of(parameters, "aggregation_strategy", STRATEGIES) or _DEFAULT_STRATEGY
        ignored, stride = list_of_texts(parameters, "ignore_labels"), whole_number(parameters, "stride", 0)
        tokenized = self._encoder.tokenize(instance)
        windows = windows_over(tokenized, self.config.text.max_tokens, stride, "stride")
        feeds, offsets = self._encoder.window_feeds(tokenized, windows), tokenized.offsets()
        grouping = Grouping(
            self.config.labels,
            self._scheme,
            strategy,
            {OUTSIDE} if ignored is None else set(ignored),
            offsets,
            self._continuations(instance, tokenized, offsets),
            windows,
        )
        return Prepared(feeds, (instance, grouping), int(feeds["attention_mask"].sum()))

    def _continuations(self, text: str, tokenized: Tokenized, offsets: Array) -> Array:
        """Returns whether each token continues a word, by the pipeline's two rules."""
        encoding = tokenized.encoding
        if self._marks_subwords:  # A mark such as ## makes a token longer than the text that it stands for.
            continues = np.array(list(map(len, encoding.tokens))) != offsets[:, 1] - offsets[:, 0]
        else:
            starts = offsets[:, 0].tolist()
            continues = np.array([at > 0 and " " not in text[at - 1 : at + 1] for at in starts], bool)
        return np.asarray(continues & (np.array(encoding.ids) != self._unknown))

    def read(self, feeds: Tensors, outputs: Tensors) -> Tensors:
        logits, count = outputs[self._output], len(self.config.labels)
        if logits.shape[2:] != (count,):
            raise ModelError(f"expected {count} scores for each token; the model gives {list(logits.shape)}")
        sizes = (feeds["attention_mask"].sum(axis=1) - self._frame_size).tolist()
        own = [row[self._before : self._before + size] for row, size in zip(logits, sizes, strict=True)]
        return {"logits": self.config.logits_of(np.concatenate(own))}

    def present(
        self, numbers: Tensors, parameters: Mapping[str, Any], context: tuple[str, Grouping]
    ) -> list[dict[str, Any]]:
        text, grouping = context
        answer = []
        for entity in grouping.entities(checked_softmax(numbers["logits"])):
            start, end = without_spaces(text, entity.start, entity.end)
            place = {"text": text[start:end], "start": start, "end": end}
            answer.append({"label": entity.label, "score": entity.score, **place})
        return answer

    def agrees(self, numbers: Tensors, reference: Tensors) -> bool:
        logits, expected = numbers["logits"], reference["logits"]
        return bool(np.isfinite(logits).all() and (logits.argmax(axis=1) == expected.argmax(axis=1)).all())

    def lead(self, numbers: Tensors, answer: Tensors) -> float:
        return top_lead(numbers["logits"], answer["logits"])

    def scores(self, numbers: Tensors) -> Array:
        return activated(numbers["logits"], "softmax")

    def input_features(self, feeds: Tensors) -> Features:
        return features_of_windows(feeds)

    def prediction_features(self, numbers: Tensors) -> Features:
        logits = numbers["logits"]
        if not len(logits):
            return {}
        counts = np.bincount(logits.argmax(axis=1), minlength=len(self.config.labels))
        counts[np.array(self.config.labels) == OUTSIDE] = 0
        best = np.sort(logits, axis=1)[:, -2:]
        return {
            "tagged share": float(counts.sum() / len(logits)),
            "commonest label": int(counts.argmax() if counts.any() else logits[0].argmax()),
            "margin": float((best[:, 1] - best[:, 0]).mean()),
        }
