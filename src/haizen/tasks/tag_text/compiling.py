"""Recognise and compile a token classifier."""

import functools
from collections.abc import Sequence
from typing import Any

from haizen.artifacts.files import ModelFiles
from haizen.core.predictor import Signature
from haizen.core.tensors import Shapes
from haizen.tasks.common.classes.config import scores_output
from haizen.tasks.common.classes.recognition import transformers_classes
from haizen.tasks.common.text.library import AWKWARD_TEXTS, LIBRARY_TOLERANCE, text_longer_than, tokens_differ
from haizen.tasks.common.text.text_config import text_settings
from haizen.tasks.common.text.token_heads import TokenHeadCompiler, library_windows
from haizen.tasks.common.text.windows import without_spaces
from haizen.tasks.compiling import Loaded
from haizen.tasks.config_files import UnknownTask, read_config
from haizen.tasks.library import Library
from haizen.tasks.tag_text.config import TagTextConfig

_NAMES = "Maria Okafor of the United Nations flew from São Paulo to Berlin on Monday."
# Ungrouped tokens are compared, since a near tie between two labels may rightly change a whole group.
_EVERY_TOKEN: dict[str, Any] = {"aggregation_strategy": "none", "ignore_labels": []}


class TagTextCompiler(TokenHeadCompiler[TagTextConfig]):
    head = "ForTokenClassification"

    def config_of(self, files: ModelFiles) -> TagTextConfig:
        classes = transformers_classes(read_config(files, "config.json"))
        if classes.activation != "softmax":
            raise UnknownTask("its tokens do not each get one of several labels, so they cannot be grouped")
        return TagTextConfig(text=text_settings(files), labels=classes.labels)

    def outputs(self, config: TagTextConfig, graph: Signature) -> dict[str, tuple[int, ...]]:
        return {scores_output([spec.name for spec in graph.outputs]): (len(config.labels),)}

    def examples(self, config: TagTextConfig, buckets: Sequence[Shapes]) -> Sequence[Any]:
        return [_NAMES, *super().examples(config, buckets)]

    def library_of(self, config: TagTextConfig, loaded: Loaded) -> Library:
        tokenizer, limit = loaded.tokenizer, config.text.max_tokens
        room = limit - tokenizer.num_special_tokens_to_add()
        inputs = functools.partial(library_windows, tokenizer, config, limit, room)
        cases = [
            (text, len(tokenizer(text).input_ids) <= limit)
            for text in (_NAMES, *AWKWARD_TEXTS, text_longer_than(limit))
        ]
        answer = None if loaded.model is None else _pipeline(loaded)
        return Library(
            "transformers", "text", cases, inputs, tokens_differ, answer, _tags_differ, _EVERY_TOKEN
        )


def _pipeline(loaded: Loaded) -> Any:
    import transformers

    pipeline = transformers.pipeline(
        "token-classification", loaded.model, tokenizer=loaded.tokenizer, device="cpu", **_EVERY_TOKEN
    )
    return lambda text: [
        (float(each["score"]), without_spaces(text, each["start"], each["end"])) for each in pipeline(text)
    ]


def _tags_differ(ours: list[dict[str, Any]], theirs: list[tuple[float, tuple[int, int]]]) -> str | None:
    if [(each["start"], each["end"]) for each in ours] != [place for _, place in theirs]:
        return "its tokens are in other places"
    # The labels are not compared, since the user may have renamed them.
    for found, (score, _) in zip(ours, theirs, strict=True):
        if abs(found["score"] - score) > LIBRARY_TOLERANCE:
            return f"it scores {found['text']!r} at {found['score']:.4g} in place of {score:.4g}"
    return None
