"""Recognise and compile a model that finds a question's answer in a text."""

import functools
from collections.abc import Sequence
from typing import Any

from haizen.artifacts.files import ModelFiles
from haizen.core.predictor import Signature
from haizen.core.tensors import Shapes, Tensors
from haizen.tasks.answer.config import MAX_ANSWER_TOKENS, AnswerConfig, span_outputs, window_size
from haizen.tasks.common.text.library import AWKWARD_TEXTS, LIBRARY_TOLERANCE, text_longer_than, tokens_differ
from haizen.tasks.common.text.text_config import text_settings
from haizen.tasks.common.text.token_heads import TokenHeadCompiler, library_windows
from haizen.tasks.common.text.tokenizer_config import tokenizer_settings
from haizen.tasks.common.text.windows import without_spaces
from haizen.tasks.compiling import Loaded
from haizen.tasks.config_files import UnknownTask, read_config
from haizen.tasks.library import Library

_QUESTION = "Who?"  # It is short, so that even a model of very few tokens has room for a context.
_Scores = dict[tuple[int, int], float]


class AnswerCompiler(TokenHeadCompiler[AnswerConfig]):
    head = "ForQuestionAnswering"
    exported_outputs = 2

    def config_of(self, files: ModelFiles) -> AnswerConfig:
        is_xlnet = read_config(files, "config.json").get("model_type") == "xlnet"
        if is_xlnet or tokenizer_settings(files).get("padding_side") == "left":
            raise UnknownTask("it pads on the left, and so takes the context before the question")
        return AnswerConfig(text=text_settings(files))

    def outputs(self, config: AnswerConfig, graph: Signature) -> dict[str, tuple[int, ...]]:
        return dict.fromkeys(span_outputs(graph), ())

    def examples(self, config: AnswerConfig, buckets: Sequence[Shapes]) -> Sequence[Any]:
        lengths = sorted({shape[1] for shapes in buckets for shape in shapes.values()})
        # The question and its separators take about eight tokens of each bucket.
        contexts = [*super().examples(config, ()), *("the " * max(length - 9, 1) for length in lengths)]
        return [{"question": _QUESTION, "context": context} for context in contexts]

    def library_of(self, config: AnswerConfig, loaded: Loaded) -> Library:
        tokenizer, limit = loaded.tokenizer, config.text.max_tokens
        frame = len(tokenizer.tokenize(_QUESTION)) + tokenizer.num_special_tokens_to_add(pair=True)

        def inputs(instance: dict[str, str]) -> Tensors:
            size = window_size(limit, frame, len(tokenizer.tokenize(instance["context"])))
            return library_windows(tokenizer, config, size, size - frame, *instance.values())

        cases = [
            ({"question": _QUESTION, "context": text}, frame + len(tokenizer.tokenize(text)) <= limit)
            for text in (*AWKWARD_TEXTS, text_longer_than(limit))
        ]
        answer = None if loaded.model is None else functools.partial(_every_span, loaded)
        return Library("transformers", "question", cases, inputs, tokens_differ, answer, _span_differs, {})


def _every_span(loaded: Loaded, instance: dict[str, str]) -> _Scores:
    """Scores every valid span from the model's logits, since transformers 5 has no pipeline for the task."""
    import torch

    encoded = loaded.tokenizer(*instance.values(), return_tensors="pt", return_offsets_mapping=True)
    offsets, sequences = encoded.pop("offset_mapping")[0].tolist(), encoded.sequence_ids()
    with torch.no_grad():
        outputs = loaded.model(**encoded, return_dict=True)
    own = [position for position, sequence in enumerate(sequences) if sequence == 1]
    shared = own + [0] * (sequences[0] is None)
    starts, ends = (outputs[name][0, shared].softmax(0).tolist() for name in ("start_logits", "end_logits"))
    scores: _Scores = {}
    for first in range(len(own)):
        for last in range(first, min(first + MAX_ANSWER_TOKENS, len(own))):
            start, end = without_spaces(instance["context"], offsets[own[first]][0], offsets[own[last]][1])
            if instance["context"][start:end].strip():
                scores[start, end] = max(scores.get((start, end), 0), starts[first] * ends[last])
    return scores


def _span_differs(ours: dict[str, Any], theirs: _Scores) -> str | None:
    """A span that ties with the library's best is as good as that."""
    its_score, best = theirs.get((ours["start"], ours["end"]), -1), max(theirs.values())
    if max(abs(ours["score"] - its_score), best - its_score) <= LIBRARY_TOLERANCE:
        return None
    return f"it answers {ours['answer']!r} at {ours['score']:.4g}, where the best span scores {best:.4g}"
