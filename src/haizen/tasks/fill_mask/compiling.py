"""Recognise and compile a masked language model."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from haizen.artifacts.files import ModelFiles
from haizen.core.model_spec import ModelSpec
from haizen.core.predictor import Signature
from haizen.core.tensors import Shapes, Tensors, TensorSpec
from haizen.tasks.common.classes.config import scores_output
from haizen.tasks.common.text.config import TOKENIZER_FILE
from haizen.tasks.common.text.library import AWKWARD_TEXTS, LIBRARY_TOLERANCE, text_library
from haizen.tasks.common.text.text_config import text_settings
from haizen.tasks.common.text.token_heads import TokenHeadCompiler
from haizen.tasks.common.text.tokenizer_config import tokenizer_settings
from haizen.tasks.compiling import Loaded, SavedGraph
from haizen.tasks.config_files import UnknownTask, read_config
from haizen.tasks.fill_mask.config import MASK_INPUT, FillMaskConfig
from haizen.tasks.fill_mask.head import projection_of, score_only_the_mask
from haizen.tasks.library import Library

_USUAL_MASKS = ("[MASK]", "<mask>")


class FillMaskCompiler(TokenHeadCompiler[FillMaskConfig]):
    head = "ForMaskedLM"
    token_marks = MASK_INPUT

    def config_of(self, files: ModelFiles) -> FillMaskConfig:
        if not (size := read_config(files, "config.json").get("vocab_size")):
            raise UnknownTask("its config.json has no vocab_size")
        return FillMaskConfig(
            text=text_settings(files),
            mask_token=_mask_token(files),
            vocabulary_size=size,
            cleans_up_spaces=bool(tokenizer_settings(files).get("clean_up_tokenization_spaces")),
        )

    def outputs(self, config: FillMaskConfig, graph: Signature) -> dict[str, tuple[int, ...]]:
        return {_output(graph).name: (config.vocabulary_size,)}

    def fitted(
        self, known: FillMaskConfig | None, graph: SavedGraph, spec: ModelSpec
    ) -> tuple[FillMaskConfig, list[str]]:
        config, notes = super().fitted(known, graph, spec)
        output = _output(graph.signature)
        can_narrow = output.dtype == "float32" and bool(projection_of(graph.model.graph, output.name))
        return replace(config, scores_only_the_mask=can_narrow), notes

    def fold_preprocessing(self, config: FillMaskConfig, graph: SavedGraph) -> bool:
        if config.scores_only_the_mask:
            score_only_the_mask(graph.model.graph, _output(graph.signature).name)
        return config.scores_only_the_mask

    def graph_feeds(self, config: FillMaskConfig, graph: Signature, feeds: Tensors) -> Tensors:
        return {spec.name: feeds[spec.name] for spec in graph.inputs}

    def bucket(self, shapes: Shapes, graph: Signature, task_inputs: Sequence[TensorSpec]) -> Shapes:
        own = super().bucket(shapes, graph, task_inputs)
        return {spec.name: own["input_ids" if spec.name == MASK_INPUT else spec.name] for spec in task_inputs}

    def examples(self, config: FillMaskConfig, buckets: Sequence[Shapes]) -> Sequence[Any]:
        """Returns the usual texts, each with a mask in place of its second word."""
        split = (text.split(" ") for text in super().examples(config, buckets))
        return [" ".join([words[0], config.mask_token, *words[2:]]) for words in split]

    def library_of(self, config: FillMaskConfig, loaded: Loaded) -> Library:
        answer = None if loaded.model is None else _pipeline(loaded, config.text.max_tokens)
        library, mask = text_library(config.text, loaded.tokenizer, answer=answer), config.mask_token
        cases = [
            (f"A {mask} {text.replace(mask, '')}", is_answered and text in AWKWARD_TEXTS)
            for text, is_answered in library.cases
        ]
        return dataclasses.replace(library, cases=cases, answers_differ=_tokens_differ, parameters={})


def _output(graph: Signature) -> TensorSpec:
    specs = {spec.name: spec for spec in graph.outputs}
    return specs[scores_output(list(specs))]


def _mask_token(files: ModelFiles) -> str:
    """Returns the token that the tokenizer's config names, or else the usual one that it has."""
    named = (read_config(files, "special_tokens_map.json") | tokenizer_settings(files)).get("mask_token")
    if named:
        return str(named["content"] if isinstance(named, dict) else named)
    if TOKENIZER_FILE not in files.names:  # The tokenizer's class then decides, and BERT's has a vocab.txt.
        is_like_bert = read_config(files, "config.json").get("model_type") != "mpnet"
        return "[MASK]" if "vocab.txt" in files.names and is_like_bert else "<mask>"
    added = {token["content"] for token in read_config(files, TOKENIZER_FILE).get("added_tokens") or ()}
    if len(found := added.intersection(_USUAL_MASKS)) != 1:
        raise UnknownTask("its tokenizer's config names no mask_token")
    return str(found.pop())


def _pipeline(loaded: Loaded, limit: int) -> Any:
    import transformers

    pipeline = transformers.pipeline("fill-mask", loaded.model, tokenizer=loaded.tokenizer, device="cpu")
    return lambda text: pipeline(text, tokenizer_kwargs={"truncation": True, "max_length": limit})


def _tokens_differ(ours: list[dict[str, Any]], theirs: list[dict[str, Any]]) -> str | None:
    """Tokens that nearly tie may change places, so each rank's score and each token are compared apart."""
    by_token = {each["token"]: each for each in theirs}
    for found, at_its_rank in zip(ours, theirs, strict=True):
        wanted = by_token.get(found["token"], theirs[-1])
        if max(abs(found["score"] - each["score"]) for each in (at_its_rank, wanted)) > LIBRARY_TOLERANCE:
            return (
                f"it gives {found['label']!r} at {found['score']:.4g} in place of "
                f"{at_its_rank['token_str']!r} at {at_its_rank['score']:.4g}"
            )
        if found["token"] in by_token and found["sequence"] != wanted["sequence"]:
            return f"it writes {found['sequence'][:60]!r} in place of {wanted['sequence'][:60]!r}"
    return None
