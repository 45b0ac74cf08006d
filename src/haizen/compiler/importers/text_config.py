"""A text model's task, from transformers' and sentence-transformers' config files."""

from typing import Any

from haizen.artifacts.files import ModelFiles
from haizen.compiler.importers.base import UnknownTask, check_keys, read_config, validated
from haizen.compiler.importers.class_config import transformers_classes
from haizen.compiler.importers.tokenizer_config import tokenizer_settings
from haizen.tasks.config import ClassifyTextConfig, EmbedConfig, Pooling, TextSettings

# In the order in which sentence-transformers joins them: the older flag, the newer name, and ours.
_POOLINGS: tuple[tuple[str, str, Pooling | None], ...] = (
    ("cls_token", "cls", "cls"),
    ("max_tokens", "max", "max"),
    ("mean_tokens", "mean", "mean"),
    ("mean_sqrt_len_tokens", "mean_sqrt_len_tokens", "mean_sqrt"),
    ("weightedmean_tokens", "weightedmean", None),
    ("lasttoken", "lasttoken", "last"),
)
# These models' positions start after the padding index, so two of them hold no token.
_OFFSET_POSITIONS = ("roberta", "xlm-roberta", "camembert", "mpnet")
_TOKENS_IF_UNLIMITED = 512  # For a model whose files set no limit. A text that is cut is reported.
_NO_LIMIT = 10**9  # transformers writes a number above this for a tokenizer that has none.

_MODEL_FILE = "config_sentence_transformers.json"
_MODEL_KEYS = (
    "prompts", "default_prompt_name", "truncate_dim",
    # These change no vector.
    "__version__", "requirements", "similarity_fn_name",
)  # fmt: skip
# sentence-transformers takes the first of these that holds anything.
_ENCODER_FILES = tuple(
    f"sentence_{name}_config.json"
    for name in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
)
_ENCODER_KEYS = (
    "max_seq_length", "do_lower_case",
    # These only change the speed, or apply to encode_query and encode_document, which haizen does not offer.
    "unpad_inputs", "backend", "query_length", "document_length",
)  # fmt: skip
_ENCODER_ONLY = {
    "transformer_task": "feature-extraction",
    "modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
    "module_output_name": "token_embeddings",
} | dict.fromkeys((
    "model_args", "model_kwargs", "tokenizer_args", "processor_kwargs", "config_args", "config_kwargs",
    "processing_kwargs", "query_expansion", "tokenizer_name_or_path",
))  # fmt: skip
_DIMENSION_KEYS = ("embedding_dimension", "word_embedding_dimension")
_POOLING_KEYS = (
    *_DIMENSION_KEYS,
    "pooling_mode",
    "include_prompt",
    *(f"pooling_mode_{flag}" for flag, _, _ in _POOLINGS),
)
_NORMALIZE_ONLY = dict.fromkeys(("module_input_name", "module_output_name"), "sentence_embedding")


@validated
def text_task(files: ModelFiles) -> ClassifyTextConfig | EmbedConfig:
    config = read_config(files, "config.json")
    is_a_classifier = any(
        name.endswith("ForSequenceClassification") for name in config.get("architectures") or ()
    )
    is_a_cross_encoder = is_a_classifier and any(
        config.get(key) for key in ("sbert_ce_default_activation_function", "sentence_transformers")
    )
    if is_a_cross_encoder or read_config(files, _MODEL_FILE).get("model_type") == "CrossEncoder":
        raise UnknownTask("it is a cross-encoder, which scores a pair of texts and not one")
    max_tokens, pad_id = _max_tokens(config, tokenizer_settings(files)), config.get("pad_token_id") or 0
    if "modules.json" in files.names:
        return _embedding(files, max_tokens, pad_id)
    if is_a_classifier:
        return ClassifyTextConfig(TextSettings(max_tokens, pad_id), transformers_classes(config))
    raise UnknownTask("it is no sequence classifier, and has no modules.json to say how to pool an embedding")


def wants_lowercase(files: ModelFiles) -> bool:
    """Whether sentence-transformers adds lowercasing to the model's own tokenizer."""
    return "modules.json" in files.names and bool(_encoder_file(files)[1].get("do_lower_case"))


def token_width(files: ModelFiles) -> int | None:
    """The length of each token's vector, as an embedding's pooling expects it."""
    pooling = read_config(files, f"{read_config(files, 'modules.json')[1]['path']}/config.json")
    return next((pooling[key] for key in _DIMENSION_KEYS if key in pooling), None)


def _max_tokens(config: dict[str, Any], tokenizer: dict[str, Any]) -> int:
    positions = config.get("max_position_embeddings") or config.get("n_positions") or 0
    positions -= 2 * (config.get("model_type") in _OFFSET_POSITIONS)
    limits = (positions, tokenizer.get("model_max_length") or tokenizer.get("max_len") or 0)
    return int(min((each for each in limits if 0 < each < _NO_LIMIT), default=_TOKENS_IF_UNLIMITED))


def _encoder_file(files: ModelFiles) -> tuple[str, dict[str, Any]]:
    """Its name and its settings."""
    found = ((name, read_config(files, name)) for name in _ENCODER_FILES)
    return next(((name, settings) for name, settings in found if settings), ("", {}))


def _embedding(files: ModelFiles, max_tokens: int, pad_id: int) -> EmbedConfig:
    model = read_config(files, _MODEL_FILE)
    check_keys(_MODEL_FILE, model, _MODEL_KEYS, {"model_type": "SentenceTransformer"})
    _, pooling_path, *normalize_path = _module_paths(files)
    check_keys(name := f"{pooling_path}/config.json", pooling := read_config(files, name), _POOLING_KEYS)
    for path in normalize_path:
        check_keys(name := f"{path}/config.json", read_config(files, name), (), _NORMALIZE_ONLY)
    name, encoder = _encoder_file(files)
    check_keys(name, encoder, _ENCODER_KEYS, _ENCODER_ONLY)
    prefix = (model.get("prompts") or {}).get(model.get("default_prompt_name")) or ""
    if prefix and not pooling.get("include_prompt", True):
        raise UnknownTask("it leaves its prompt out of the pooling")
    if (dimensions := model.get("truncate_dim")) is not None and dimensions < 1:
        raise ValueError(f"truncate_dim is {dimensions}")
    text = TextSettings(encoder.get("max_seq_length") or max_tokens, pad_id, prefix)
    return EmbedConfig(text, _poolings(pooling), bool(normalize_path), dimensions)


def _module_paths(files: ModelFiles) -> list[str]:
    modules = read_config(files, "modules.json")
    # A class from any other package is the repository's own code, whatever its name.
    kinds = [
        kind.rpartition(".")[2] if kind.startswith("sentence_transformers.") else kind
        for kind in (module["type"] for module in modules)
    ]
    if kinds[:2] != ["Transformer", "Pooling"] or kinds[2:] not in ([], ["Normalize"]):
        raise UnknownTask(f"its modules ({', '.join(kinds)}) are not Transformer, Pooling and Normalize")
    for module in modules:
        check_keys("modules.json", module, ("idx", "name", "path", "type"), {"kwargs": None})
    if modules[0].get("path"):
        raise UnknownTask(f"its Transformer module lies in the folder {modules[0]['path']}, not at the top")
    return [module.get("path", "") for module in modules]


def _poolings(config: dict[str, Any]) -> tuple[Pooling, ...]:
    named = config.get("pooling_mode") or [
        name for flag, name, _ in _POOLINGS if config.get(f"pooling_mode_{flag}")
    ]
    names = [named] if isinstance(named, str) else named
    ours = {name: pooling for _, name, pooling in _POOLINGS if pooling}
    if not names or set(names) - ours.keys():
        raise UnknownTask(f"its pooling ({', '.join(names) or 'none'}) is not supported")
    return tuple(ours[name] for name in names)
