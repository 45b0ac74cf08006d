"""What transformers' and sentence-transformers' config files say of any text model."""

from collections.abc import Collection
from typing import Any

from haizen.artifacts.files import ModelFiles
from haizen.tasks.common.text.config import TextSettings
from haizen.tasks.common.text.tokenizer_config import tokenizer_settings
from haizen.tasks.config_files import UnknownTask, check_keys, read_config

# These models' positions start after the padding index, so two of them hold no token.
_OFFSET_POSITIONS = ("roberta", "xlm-roberta", "camembert", "mpnet")
# This applies if a model's files set no limit. The client is told when a text is truncated.
_TOKENS_IF_UNLIMITED = 512
_NO_LIMIT = 10**9  # transformers writes a number above this for a tokenizer with no limit.
# Each of these heads has a task of its own, which says why a model that has it is refused.
TOKEN_HEADS = ("ForTokenClassification", "ForQuestionAnswering", "ForMaskedLM")
SENTENCE_MODEL_FILE = "config_sentence_transformers.json"
# sentence-transformers takes the first of these that holds anything.
_ENCODER_FILES = tuple(
    f"sentence_{name}_config.json"
    for name in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
)
# The last two of these only change the speed.
_ENCODER_KEYS = ("max_seq_length", "do_lower_case", "unpad_inputs", "backend")
_ENCODER_KEYS_TO_BE_EMPTY = (
    "model_args", "model_kwargs", "tokenizer_args", "processor_kwargs", "config_args", "config_kwargs",
    "processing_kwargs", "query_length", "document_length", "query_expansion", "tokenizer_name_or_path",
)  # fmt: skip


def has_the_head(files: ModelFiles, *heads: str) -> bool:
    """Whether the model's class has a name that ends in one of these, such as ForMaskedLM."""
    return any(name.endswith(heads) for name in read_config(files, "config.json").get("architectures") or ())


def is_a_sequence_classifier(files: ModelFiles) -> bool:
    return has_the_head(files, "ForSequenceClassification")


def is_a_cross_encoder(files: ModelFiles) -> bool:
    """Whether sentence-transformers has marked it as one, in any of the ways that it has had."""
    config = read_config(files, "config.json")
    is_marked = config.get("sbert_ce_default_activation_function") or config.get("sentence_transformers")
    if is_marked and is_a_sequence_classifier(files):
        return True
    return bool(read_config(files, SENTENCE_MODEL_FILE).get("model_type") == "CrossEncoder")


def refuse_a_cross_encoder(files: ModelFiles) -> None:
    if is_a_cross_encoder(files):
        raise UnknownTask("it is a cross-encoder, which scores a pair of texts and not one")


def text_settings(files: ModelFiles) -> TextSettings:
    config = read_config(files, "config.json")
    return TextSettings(_max_tokens(config, tokenizer_settings(files)), config.get("pad_token_id") or 0)


def wants_lowercase(files: ModelFiles) -> bool:
    """Whether sentence-transformers adds lowercasing to the model's own tokenizer."""
    return "modules.json" in files.names and bool(encoder_file(files)[1].get("do_lower_case"))


def _max_tokens(config: dict[str, Any], tokenizer: dict[str, Any]) -> int:
    positions = config.get("max_position_embeddings") or config.get("n_positions") or 0
    positions -= 2 * (config.get("model_type") in _OFFSET_POSITIONS)
    limits = (positions, tokenizer.get("model_max_length") or tokenizer.get("max_len") or 0)
    return int(min((each for each in limits if 0 < each < _NO_LIMIT), default=_TOKENS_IF_UNLIMITED))


def encoder_file(files: ModelFiles) -> tuple[str, dict[str, Any]]:
    """Returns the name and contents of sentence-transformers' config file for the encoder."""
    found = ((name, read_config(files, name)) for name in _ENCODER_FILES)
    return next(((name, settings) for name, settings in found if settings), ("", {}))


def checked_encoder_file(
    files: ModelFiles, task: str, model_output: str, module_output: str, also_honoured: Collection[str] = ()
) -> dict[str, Any]:
    """Returns the encoder's settings. Raises UnknownTask if they ask for another task, output or option."""
    only = {
        "transformer_task": task,
        "modality_config": {"text": {"method": "forward", "method_output_name": model_output}},
        "module_output_name": module_output,
    } | {key: None for key in _ENCODER_KEYS_TO_BE_EMPTY if key not in also_honoured}
    name, settings = encoder_file(files)
    check_keys(name, settings, (*_ENCODER_KEYS, *also_honoured), only)
    return settings


def check_module(module: dict[str, Any]) -> None:
    """Refuses an entry of modules.json that passes arguments to its module."""
    check_keys("modules.json", module, ("idx", "name", "path", "type"), {"kwargs": None})
