"""What a sequence classifier's files say it is for, and how they say that it reads a pair."""

import re
from typing import Any, NamedTuple

import onnx
from msgspec.structs import replace

from haizen.artifacts.files import ModelFiles
from haizen.tasks.common.classes.config import Classes
from haizen.tasks.common.classes.recognition import transformers_classes
from haizen.tasks.common.text.config import TextSettings
from haizen.tasks.common.text.text_config import (
    SENTENCE_MODEL_FILE,
    check_module,
    checked_encoder_file,
    is_a_cross_encoder,
    is_a_sequence_classifier,
    text_settings,
)
from haizen.tasks.common.text.tokenizer_config import input_names
from haizen.tasks.config_files import UnknownTask, check_keys, read_config

_MODEL_KEYS = (
    "prompts", "default_prompt_name", "activation_fn",
    # These change no score in float32.
    "__version__", "requirements", "keep_in_fp32_modules",
)  # fmt: skip
_ACTIVATION = re.compile(r"torch\.nn\.(?:\w+\.)*(Identity|Sigmoid)")


class SequenceClassifier(NamedTuple):
    text: TextSettings
    classes: Classes
    entailment: int | None  # The class that means entailment, if it is an NLI model.
    why_no_batches_of_pairs: str | None
    # sentence-transformers has marked it as a cross-encoder, and it gives one score.
    is_a_reranker: bool
    # It gives one score, and nothing says what that means. Many rerankers are saved so.
    may_be_a_reranker: bool

    @property
    def task_name(self) -> str:
        if self.is_a_reranker:
            return "rerank"
        is_nli = self.entailment is not None and not self.why_no_batches_of_pairs
        return "zero-shot" if is_nli else "classify-text"


def described_task(files: ModelFiles, graph: onnx.GraphProto | None) -> str | None:
    """Returns the name of a sequence classifier's task, or None if the files describe another model."""
    # A modules.json that is not a cross-encoder's describes an embedding.
    if is_a_cross_encoder(files) or (is_a_sequence_classifier(files) and "modules.json" not in files.names):
        return sequence_classifier(files, graph).task_name
    return None


def sequence_classifier(files: ModelFiles, graph: onnx.GraphProto | None) -> SequenceClassifier:
    """Raises UnknownTask if it is none, or has a setting that is not reproduced."""
    config, is_marked = read_config(files, "config.json"), is_a_cross_encoder(files)
    if not is_a_sequence_classifier(files):
        kind = "a cross-encoder, but " * is_marked
        raise UnknownTask(f"it is {kind}no sequence classifier")
    text = replace(text_settings(files), has_token_types=_has_token_types(files, config))
    model: dict[str, Any] = {}
    if "modules.json" in files.names:
        model, encoder = _sentence_transformers_files(files)
        prefix = (model.get("prompts") or {})[name] if (name := model.get("default_prompt_name")) else ""
        text = replace(text, max_tokens=encoder.get("max_seq_length") or text.max_tokens, prefix=prefix or "")
    classes = transformers_classes(config)
    if _saved_activation(config, model) == "Sigmoid":
        classes = replace(classes, activation="sigmoid")
    has_a_mask = graph is None or any(each.name == "attention_mask" for each in graph.input)
    return SequenceClassifier(
        text,
        classes,
        _entailment(config, classes),
        None if has_a_mask else "its graph takes no attention_mask, so it would read padding as text",
        is_marked and len(classes.labels) == 1,
        has_a_mask and classes.labels == ("LABEL_0",) and not config.get("problem_type"),
    )


def _sentence_transformers_files(files: ModelFiles) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the settings of a cross-encoder that was saved with modules, and those of its one module."""
    modules = read_config(files, "modules.json")
    kinds = [module["type"] for module in modules]
    if not re.fullmatch(r"sentence_transformers\.[\w.]+\.Transformer", " ".join(kinds)) or modules[0]["path"]:
        raise UnknownTask(
            f"its modules ({', '.join(kinds)}) are not the one Transformer, at the top, of a cross-encoder"
        )
    check_module(modules[0])
    model = read_config(files, SENTENCE_MODEL_FILE)
    check_keys(SENTENCE_MODEL_FILE, model, _MODEL_KEYS, {"model_type": "CrossEncoder"})
    return model, checked_encoder_file(files, "sequence-classification", "logits", "scores")


def _saved_activation(config: dict[str, Any], model: dict[str, Any]) -> str | None:
    """Each generation of sentence-transformers saved it in another place, and the newest counts."""
    inner = config.get("sentence_transformers") or {}
    check_keys("config.json's sentence_transformers", inner, ("activation_fn", "version"))
    named = (
        model.get("activation_fn")
        or inner.get("activation_fn")
        or config.get("sbert_ce_default_activation_function")
    )
    if not named:
        return None
    if not (found := _ACTIVATION.fullmatch(named)):
        raise UnknownTask(f"it is a cross-encoder whose activation, {named[:80]}, is not supported")
    return found[1]


def _has_token_types(files: ModelFiles, config: dict[str, Any]) -> bool:
    if names := input_names(files):
        return "token_type_ids" in names
    return config.get("type_vocab_size") != 1


def _entailment(config: dict[str, Any], classes: Classes) -> int | None:
    """transformers looks in label2id. That is often left out, and id2label then says the same."""
    named = [
        *(config.get("label2id") or {}).items(),
        *zip(classes.labels, range(len(classes.labels)), strict=True),
    ]
    index = next((int(index) for label, index in named if label.lower().startswith("entail")), None)
    return index if len(classes.labels) > 1 and index in range(len(classes.labels)) else None
