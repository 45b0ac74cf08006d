"""A question and a context in, the span of the context that answers it out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from haizen.core.errors import BadInput, ModelError
from haizen.core.predictor import Signature
from haizen.core.task_schema import (
    BOOLEAN,
    COUNT,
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
from haizen.tasks.answer.config import MAX_ANSWER_TOKENS, AnswerConfig, span_outputs, window_size
from haizen.tasks.answer.spans import Span, best_spans, span_logits
from haizen.tasks.base import Prepared, Task
from haizen.tasks.common.classes.leads import top_lead
from haizen.tasks.common.features import Features
from haizen.tasks.common.parameters import is_on, top_k_up_to, whole_number
from haizen.tasks.common.text.instances import check_fields, text_in
from haizen.tasks.common.text.token_scores import features_of_windows
from haizen.tasks.common.text.windows import (
    LONG_BYTES,
    Tokenized,
    WindowEncoder,
    windows_over,
    without_spaces,
)
from haizen.tasks.compiling import TaskCompiler

_MOST_ANSWERS = 100
_LONGEST_ANSWER = 512  # The search grows with the square of this, so it is bounded for models of long inputs.
_SWITCH = BOOLEAN | {"default": False}
_SPAN = object_of(answer=STRING, score=NUMBER, start=INTEGER, end=INTEGER)

SPANS = TaskSchema(
    {"anyOf": [_SPAN, array_of(_SPAN)]},
    (
        strings("answer"),
        TensorSpec("score", "float32", (None,)),
        TensorSpec("start", "int64", (None,)),
        TensorSpec("end", "int64", (None,)),
    ),
    (
        RequestParameter(
            "top_k",
            "How many answers to return; more than one come as a list",
            COUNT | {"maximum": _MOST_ANSWERS, "default": 1},
        ),
        RequestParameter(
            "max_answer_len", "The most tokens in an answer", COUNT | {"default": MAX_ANSWER_TOKENS}
        ),
        RequestParameter(
            "handle_impossible_answer", "Whether an empty answer may say that the context has none", _SWITCH
        ),
        RequestParameter("align_to_words", "Whether an answer is widened to whole words", _SWITCH),
        RequestParameter("max_seq_len", "The tokens in a window, with the question", COUNT),
        RequestParameter(
            "doc_stride", "How many tokens the windows of a long context share", INTEGER | {"minimum": 0}
        ),
    ),
    instance=object_of(question=STRING, context=STRING),
)


@dataclass(frozen=True)
class _Search:
    """One context, and what a request wants from it."""

    text: str
    offsets: Array
    windows: Sequence[range]
    position: int  # Where each row's part of the context begins.
    count: int
    longest: int
    may_be_empty: bool

    def found(self, span: Span) -> dict[str, Any]:
        first, last = int(self.offsets[span.first, 0]), int(self.offsets[span.last, 1])
        start, end = without_spaces(self.text, first, last)
        return {"answer": self.text[start:end], "score": span.score, "start": start, "end": end}


class Answer(Task[AnswerConfig]):
    config_type = AnswerConfig
    signature = Signature("answer", "object", "span", schema=SPANS)
    agreement = "the same best span"
    has_several_rows = ranks = True
    long_bytes = LONG_BYTES

    def __init__(self, config: AnswerConfig, graph: Signature, folder: Path) -> None:
        super().__init__(config, graph, folder)
        self._encoder = WindowEncoder(config.text, graph, folder)
        self._outputs = dict(zip(("start", "end"), span_outputs(graph), strict=True))
        self.padding = self._encoder.padding
        self.facts = ModelFacts(config.text.max_tokens)
        frame = self._encoder.row([-1], [-2]).ids
        question, context = frame.index(-1), frame.index(-2)
        self._before, self._after = question, len(frame) - context - 1
        self._separator = frame[question + 1 : context]

    @staticmethod
    def compiler() -> TaskCompiler[Any]:
        from haizen.tasks.answer.compiling import AnswerCompiler

        return AnswerCompiler()

    def prepare(self, instance: Any, parameters: Mapping[str, Any], notices: dict[str, str]) -> Prepared:
        check_fields(instance, "question", "context")
        question, text = (text_in(instance[name], f"the {name}") for name in ("question", "context"))
        count, overlap = top_k_up_to(parameters, 1, _MOST_ANSWERS), whole_number(parameters, "doc_stride", 0)
        longest = min(whole_number(parameters, "max_answer_len") or MAX_ANSWER_TOKENS, _LONGEST_ANSWER)
        if (may_be_empty := is_on(parameters, "handle_impossible_answer")) and not self._before:
            raise BadInput("handle_impossible_answer needs a token such as [CLS], and this model has none")
        tokenized = self._encoder.tokenize(text, question)
        if not tokenized.count:
            raise BadInput("the context is empty")
        windows = windows_over(tokenized, self._size(tokenized, parameters), overlap, "doc_stride")
        offsets = _word_offsets(tokenized) if is_on(parameters, "align_to_words") else tokenized.offsets()
        search = _Search(text, offsets, windows, tokenized.position, count, longest, may_be_empty)
        feeds = self._encoder.window_feeds(tokenized, windows)
        return Prepared(feeds, search, int(feeds["attention_mask"].sum()))

    def _size(self, tokenized: Tokenized, parameters: Mapping[str, Any]) -> int:
        """Returns the windows' size, and refuses a question that leaves the context too little of it."""
        limit, frame = self.config.text.max_tokens, tokenized.frame_size
        size = whole_number(parameters, "max_seq_len") or window_size(limit, frame, tokenized.count)
        if size > limit:
            raise BadInput(f"max_seq_len must be at most the model's {limit} tokens; got {size}")
        if (excess := min(tokenized.count, max(size // 4, 1)) - (size - frame)) > 0:
            length = len(tokenized.before[0])
            raise BadInput(
                f"the question is too long: it has {length} tokens, and may have {max(length - excess, 0)}, "
                f"since it shares a window of {size} with the context"
            )
        return size

    def read(self, feeds: Tensors, outputs: Tensors) -> Tensors:
        """Returns the logits of the context and of the first token, with minus infinity for all others.

        The feeds show the context only as what follows the first separator. That takes in too much if the
        question itself holds one, so `present` narrows it.
        """
        ids = feeds["input_ids"]
        positions, first = np.arange(ids.shape[1]), self._before
        if self._separator:
            first += int((ids[0, first:] == self._separator[0]).argmax()) + len(self._separator)
        stops = feeds["attention_mask"].sum(axis=1, keepdims=True) - self._after
        is_kept = (positions < stops) & ((positions >= first) | (positions == 0))
        numbers = {}
        for key, name in self._outputs.items():
            if outputs[name].ndim != 2:
                raise ModelError(f"expected a score for each token; {name!r} has shape {outputs[name].shape}")
            numbers[key] = self.config.logits_of(outputs[name][:, : len(positions)])
            numbers[key][~is_kept] = -np.inf
        return numbers

    def present(self, numbers: Tensors, parameters: Mapping[str, Any], context: _Search) -> Any:
        starts, ends = (
            self._without_the_question(numbers[key], context.position) for key in ("start", "end")
        )
        # Spans of different tokens can have the same characters, so more are found than are wanted.
        spare = 2 * context.count + 10
        spans, empty = best_spans(starts, ends, context.position, context.windows, context.longest, spare)
        found: dict[tuple[int, int], dict[str, Any]] = {}
        for span in spans:
            if (each := context.found(span))["answer"].strip():
                found.setdefault((each["start"], each["end"]), each)
            if len(found) == context.count:
                break
        answers = list(found.values())
        if context.may_be_empty or not answers:
            answers.append({"answer": "", "score": empty if self._before else 0.0, "start": 0, "end": 0})
            answers.sort(key=lambda each: -each["score"])
        return answers[: context.count] if context.count > 1 else answers[0]

    def _without_the_question(self, logits: Array, position: int) -> Array:
        logits = logits.copy()
        logits[:, min(self._before, 1) : position] = -np.inf
        return logits

    def agrees(self, numbers: Tensors, reference: Tensors) -> bool:
        if not all(np.isfinite(logits.max(axis=1)).all() for logits in numbers.values()):
            return False
        (found, empty), (expected, its_empty) = map(_best_of_any_row, (numbers, reference))
        is_as_empty = (empty > found.score) == (its_empty > expected.score)
        return (found.first, found.last) == (expected.first, expected.last) and is_as_empty

    def lead(self, numbers: Tensors, answer: Tensors) -> float:
        """The best span must stay ahead of the others, and on the same side of no answer."""
        spans, over_none = _spans_and_lead_over_none(numbers)
        chosen, chosen_over_none = (
            (spans, over_none) if answer is numbers else _spans_and_lead_over_none(answer)
        )
        return float(np.minimum(top_lead(spans, chosen), -over_none if chosen_over_none < 0 else over_none))

    def scores(self, numbers: Tensors) -> Array:
        return np.array([_best_of_any_row(numbers)[0].score])

    def input_features(self, feeds: Tensors) -> Features:
        return features_of_windows(feeds)

    def prediction_features(self, numbers: Tensors) -> Features:
        span, empty = _best_of_any_row(numbers)
        return {"score": span.score, "answer tokens": span.last - span.first + 1.0, "no answer": empty}


def _best_of_any_row(numbers: Tensors) -> tuple[Span, float]:
    """Returns the best span and the score of no answer, as if the rows were windows that share no token."""
    rows, size = numbers["start"][:, 1:].shape
    windows = [range(row * size, (row + 1) * size) for row in range(rows)]
    spans, empty = best_spans(numbers["start"], numbers["end"], 1, windows, MAX_ANSWER_TOKENS, 1)
    return spans[0], empty


def _spans_and_lead_over_none(numbers: Tensors) -> tuple[Array, float]:
    starts, ends = numbers["start"], numbers["end"]
    spans = span_logits(starts[:, 1:], ends[:, 1:], MAX_ANSWER_TOKENS)
    return spans, float(spans.max()) - float((starts[:, 0] + ends[:, 0]).min())


def _word_offsets(tokenized: Tokenized) -> Array:
    """Returns, for each token of the context, the start and end of its word."""
    offsets, words = tokenized.offsets(), np.array(tokenized.encoding.word_ids)
    firsts, lasts = np.searchsorted(words, words), np.searchsorted(words, words, side="right") - 1
    return np.stack([offsets[firsts, 0], offsets[lasts, 1]], axis=1)
