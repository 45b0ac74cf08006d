"""A text model's task, from transformers' and sentence-transformers' config files."""

from typing import Any

from haizen.compiler.importers.base import UnknownTask, read_config, validated
from haizen.compiler.importers.class_config import transformers_classes
from haizen.sources.files import ModelFiles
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


@validated
def text_task(files: ModelFiles) -> ClassifyTextConfig | EmbedConfig:
    config, tokenizer = read_config(files, "config.json"), read_config(files, "tokenizer_config.json")
    if tokenizer.get("truncation_side", "right") != "right":
        raise UnknownTask("its tokenizer truncates on the left")
    positions = config.get("max_position_embeddings") or 512
    positions -= 2 * (config.get("model_type") in _OFFSET_POSITIONS)
    max_tokens = int(min(tokenizer.get("model_max_length") or positions, positions))
    pad_id = config.get("pad_token_id") or 0
    if "modules.json" in files.names:
        return _embedding(files, max_tokens, pad_id)
    if any(name.endswith("ForSequenceClassification") for name in config.get("architectures") or ()):
        return ClassifyTextConfig(TextSettings(max_tokens, pad_id), transformers_classes(config))
    raise UnknownTask("it is no sequence classifier, and has no modules.json to say how to pool an embedding")


def _embedding(files: ModelFiles, max_tokens: int, pad_id: int) -> EmbedConfig:
    modules = read_config(files, "modules.json")
    kinds = [module["type"].rpartition(".")[2] for module in modules]
    if kinds[:2] != ["Transformer", "Pooling"] or kinds[2:] not in ([], ["Normalize"]):
        raise UnknownTask(f"its modules ({', '.join(kinds)}) are not Transformer, Pooling and Normalize")
    pooling = read_config(files, f"{modules[1]['path']}/config.json")
    encoder = read_config(files, "sentence_bert_config.json")
    prompts = read_config(files, "config_sentence_transformers.json")
    prefix = (prompts.get("prompts") or {}).get(prompts.get("default_prompt_name"), "")
    if prefix and not pooling.get("include_prompt", True):
        raise UnknownTask("it leaves its prompt out of the pooling")
    max_tokens = encoder.get("max_seq_length") or max_tokens
    text = TextSettings(max_tokens, pad_id, prefix, lowercase=encoder.get("do_lower_case", False))
    return EmbedConfig(text, _poolings(pooling), normalize="Normalize" in kinds)


def _poolings(config: dict[str, Any]) -> tuple[Pooling, ...]:
    named = config.get("pooling_mode") or [
        name for flag, name, _ in _POOLINGS if config.get(f"pooling_mode_{flag}")
    ]
    names = [named] if isinstance(named, str) else named
    ours = {name: pooling for _, name, pooling in _POOLINGS if pooling}
    if not names or set(names) - ours.keys():
        raise UnknownTask(f"its pooling ({', '.join(names) or 'none'}) is not supported")
    return tuple(ours[name] for name in names)
