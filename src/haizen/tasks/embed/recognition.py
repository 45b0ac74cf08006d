"""An embedding's settings, from sentence-transformers' config files."""

from typing import Any

from haizen.artifacts.files import ModelFiles
from haizen.core.settings import Pooling
from haizen.tasks.common.text.config import TextSettings
from haizen.tasks.common.text.text_config import SENTENCE_MODEL_FILE, encoder_file
from haizen.tasks.config_files import UnknownTask, check_keys, read_config
from haizen.tasks.embed.config import EmbedConfig

# The poolings are in the order in which sentence-transformers joins them. Each has its older flag, its newer
# name, and haizen's name.
_POOLINGS: tuple[tuple[str, str, Pooling], ...] = (
    ("cls_token", "cls", "cls"),
    ("max_tokens", "max", "max"),
    ("mean_tokens", "mean", "mean"),
    ("mean_sqrt_len_tokens", "mean_sqrt_len_tokens", "mean_sqrt"),
    ("weightedmean_tokens", "weightedmean", "weighted_mean"),
    ("lasttoken", "lasttoken", "last"),
)

_MODEL_KEYS = (
    "prompts", "default_prompt_name", "truncate_dim",
    # These change no vector.
    "__version__", "requirements", "similarity_fn_name",
)  # fmt: skip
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


def token_width(files: ModelFiles) -> int | None:
    """The length of each token's vector, as an embedding's pooling expects it."""
    pooling = read_config(files, f"{read_config(files, 'modules.json')[1]['path']}/config.json")
    return next((pooling[key] for key in _DIMENSION_KEYS if key in pooling), None)


def embedding_config(files: ModelFiles, plain: TextSettings) -> EmbedConfig:
    model = read_config(files, SENTENCE_MODEL_FILE)
    check_keys(SENTENCE_MODEL_FILE, model, _MODEL_KEYS, {"model_type": "SentenceTransformer"})
    _, pooling_path, *normalize_path = _module_paths(files)
    check_keys(name := f"{pooling_path}/config.json", pooling := read_config(files, name), _POOLING_KEYS)
    for path in normalize_path:
        check_keys(name := f"{path}/config.json", read_config(files, name), (), _NORMALIZE_ONLY)
    name, encoder = encoder_file(files)
    check_keys(name, encoder, _ENCODER_KEYS, _ENCODER_ONLY)
    prefix = (model.get("prompts") or {}).get(model.get("default_prompt_name")) or ""
    if prefix and not pooling.get("include_prompt", True):
        raise UnknownTask("it leaves its prompt out of the pooling")
    if (dimensions := model.get("truncate_dim")) is not None and dimensions < 1:
        raise ValueError(f"truncate_dim is {dimensions}")
    text = TextSettings(encoder.get("max_seq_length") or plain.max_tokens, plain.pad_id, prefix)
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
    ours = {name: pooling for _, name, pooling in _POOLINGS}
    if not names or set(names) - ours.keys():
        raise UnknownTask(f"its pooling ({', '.join(names) or 'none'}) is not supported")
    return tuple(ours[name] for name in names)
