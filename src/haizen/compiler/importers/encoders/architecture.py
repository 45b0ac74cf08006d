"""What a config.json says of a transformer encoder, and whether its graph can be built without PyTorch.

This module reads no weights and imports no array library, so it is cheap enough to call before a download.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

import msgspec

from haizen.serialization.text import preview
from haizen.tasks.config_files import UnknownTask, check_keys

Activation = Literal[
    "gelu", "gelu_python", "gelu_new", "gelu_fast", "gelu_pytorch_tanh", "quick_gelu", "relu", "silu",
    "swish", "tanh", "linear",
]  # fmt: skip
_Size = Annotated[int, msgspec.Meta(ge=1)]
_Count = Annotated[int, msgspec.Meta(ge=0)]
# A config may give one number for both. A union with _Size would crash msgspec's garbage collection.
_Pair = tuple[_Size, _Size]


class Settings(msgspec.Struct, frozen=True):
    """The settings that shape a graph, under BERT's names and with its defaults."""

    hidden_size: _Size = 768
    num_hidden_layers: _Size = 12
    num_attention_heads: _Size = 12
    intermediate_size: _Size = 3072
    hidden_act: Activation = "gelu"
    layer_norm_eps: float = 1e-12
    num_labels: _Size = 2
    # These are for text.
    vocab_size: _Size = 30522
    max_position_embeddings: _Size = 512
    type_vocab_size: _Size = 2
    pad_token_id: int | None = 0
    tie_word_embeddings: bool = True
    # These are for images.
    image_size: _Pair = (224, 224)
    patch_size: _Pair = (16, 16)
    num_channels: _Size = 3
    qkv_bias: bool = True
    pooler_act: Activation = "tanh"
    pooler_output_size: _Size | None = None
    mlp_ratio: float = 4
    use_swiglu_ffn: bool = False
    num_register_tokens: _Count = 0


@dataclass(frozen=True)
class Family:
    layout: Literal["bert", "distilbert", "roberta", "mpnet", "vit", "dinov2"]  # How its layers are arranged.
    classes: str  # The start of its class names in transformers.
    prefix: str  # The start of the encoder's weight names, in a model with a head.
    keys: tuple[str, ...]  # The fields of Settings that transformers reads for this family.
    defaults: Mapping[str, Any] = field(default_factory=dict)
    spelling: Mapping[str, str] = field(default_factory=dict)  # Its own keys for fields of Settings.

    @property
    def takes_images(self) -> bool:
        return self.layout in ("vit", "dinov2")


_SIZES = ("hidden_size", "num_hidden_layers", "num_attention_heads", "num_labels")
_LAYERS = (*_SIZES, "hidden_act", "layer_norm_eps")
_TOKENS = ("vocab_size", "max_position_embeddings", "pad_token_id", "tie_word_embeddings")
_MPNET = (*_LAYERS, *_TOKENS, "intermediate_size")
_BERT = (*_MPNET, "type_vocab_size")
_PATCHES = (*_LAYERS, "image_size", "patch_size", "num_channels", "qkv_bias")
_VIT = (*_PATCHES, "intermediate_size", "pooler_act", "pooler_output_size")
_DINOV2 = (*_PATCHES, "mlp_ratio", "use_swiglu_ffn")
_DISTILBERT_SPELLING = {
    "dim": "hidden_size", "n_layers": "num_hidden_layers", "n_heads": "num_attention_heads",
    "hidden_dim": "intermediate_size", "activation": "hidden_act",
}  # fmt: skip

FAMILIES = {
    "bert": Family("bert", "Bert", "bert", _BERT),
    "distilbert": Family(
        "distilbert",
        "DistilBert",
        "distilbert",
        (*_SIZES, *_TOKENS),
        {"num_hidden_layers": 6},
        _DISTILBERT_SPELLING,
    ),
    "roberta": Family("roberta", "Roberta", "roberta", _BERT, {"vocab_size": 50265, "pad_token_id": 1}),
    "xlm-roberta": Family("roberta", "XLMRoberta", "roberta", _BERT, {"pad_token_id": 1}),
    "camembert": Family("roberta", "Camembert", "roberta", _BERT, {"pad_token_id": 1}),
    "mpnet": Family("mpnet", "MPNet", "mpnet", _MPNET, {"vocab_size": 30527, "pad_token_id": 1}),
    "vit": Family("vit", "ViT", "vit", _VIT),
    "dinov2": Family("dinov2", "Dinov2", "dinov2", _DINOV2, {"layer_norm_eps": 1e-6, "patch_size": (14, 14)}),
    "dinov2_with_registers": Family(
        "dinov2",
        "Dinov2WithRegisters",
        "dinov2_with_registers",
        (*_DINOV2, "num_register_tokens"),
        {"layer_norm_eps": 1e-6, "num_register_tokens": 4},
    ),
}
NO_HEAD = "Model"
TEXT_HEADS = (
    NO_HEAD, "ForSequenceClassification", "ForTokenClassification", "ForQuestionAnswering", "ForMaskedLM",
)  # fmt: skip
IMAGE_HEADS = (NO_HEAD, "ForImageClassification")

_HARMLESS = (
    # transformers ignores a field that belongs to another family, and so does the builder.
    *Settings.__struct_fields__,
    # These say where the model came from. The weights' own type is in their file.
    "model_type", "architectures", "_name_or_path", "name_or_path", "_commit_hash", "transformers_version",
    "torch_dtype", "dtype", "finetuning_task", "tokenizer_class", "language",
    "transformers.js_config",
    # The tasks read these.
    "id2label", "label2id", "_num_labels", "problem_type", "task_specific_params", "sentence_transformers",
    "sbert_ce_default_activation_function", "bos_token_id", "eos_token_id", "eos_token_ids", "sep_token_id",
    "cls_token_id", "mask_token_id", "unk_token_id",
    # These apply only to training. Sinusoidal positions and layer scales are stored among the weights.
    "attention_probs_dropout_prob", "hidden_dropout_prob", "classifier_dropout", "dropout",
    "attention_dropout", "qa_dropout", "seq_classif_dropout", "drop_path_rate", "initializer_range",
    "gradient_checkpointing", "sinusoidal_pos_embds", "layerscale_value", "use_mask_token", "tie_weights_",
    # These choose how PyTorch runs the model, and what it returns besides the answer.
    "use_cache", "output_past", "output_attentions", "output_hidden_states", "return_dict", "torchscript",
    "use_bfloat16", "chunk_size_feed_forward", "xla_device", "tf_legacy_loss", "attn_implementation",
    "_attn_implementation", "_attn_implementation_autoset",
    # Google's first BERT checkpoints have these, which no version of transformers has read.
    "directionality", "pooler_fc_size", "pooler_num_attention_heads", "pooler_num_fc_layers",
    "pooler_size_per_head", "pooler_type",
    # These are for heads that are not built here: backbones and masked image modelling.
    "encoder_stride", "apply_layernorm", "reshape_hidden_states", "stage_names", "out_features",
    "out_indices", "_out_features", "_out_indices",
    # transformers ignores these two of DINOv2's. It antialiases the positions of any model with registers.
    "interpolate_antialias", "interpolate_offset",
    # Old versions of transformers wrote their settings for generation into every config.
    "max_length", "min_length", "do_sample", "early_stopping", "num_beams", "num_beam_groups", "temperature",
    "top_k", "top_p", "typical_p", "repetition_penalty", "length_penalty", "diversity_penalty", "prefix",
    "no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "bad_words_ids", "num_return_sequences",
    "output_scores", "return_dict_in_generate", "forced_bos_token_id", "forced_eos_token_id",
    "suppress_tokens", "begin_suppress_tokens", "remove_invalid_values", "exponential_decay_length_penalty",
    "decoder_start_token_id", "tie_encoder_decoder", "cross_attention_hidden_size",
)  # fmt: skip
_ONLY = {
    "position_embedding_type": "absolute",
    "is_decoder": False,
    "is_encoder_decoder": False,
    "add_cross_attention": False,
    "pruned_heads": None,
    "auto_map": None,
    "quantization_config": None,
    "relative_attention_num_buckets": 32,  # transformers' MPNet uses 32, whatever this says.
}


@dataclass(frozen=True)
class Architecture:
    family: Family
    head: str  # The end of its class name: one of TEXT_HEADS or IMAGE_HEADS.
    settings: Settings


class NotBuilt(Exception):
    """Only PyTorch can give this model's graph. The message is a clause that says why."""


def why_not_built(config: Mapping[str, Any]) -> str | None:
    """Returns why a model with this config.json needs PyTorch, or None if its graph is built here."""
    try:
        read_architecture(config)
    except NotBuilt as reason:
        return str(reason)
    return None


def read_architecture(config: Mapping[str, Any]) -> Architecture:
    """Raises NotBuilt unless every key is honoured or is known to change no answer."""
    if not (family := FAMILIES.get(str(config.get("model_type")))):
        raise NotBuilt(f"its `model_type` is {preview(config.get('model_type'))}")
    named = config.get("architectures") or [family.classes + NO_HEAD]
    name = named[0] if isinstance(named, list) else named
    heads = IMAGE_HEADS if family.takes_images else TEXT_HEADS
    if not (head := next((each for each in heads if name == family.classes + each), None)):
        raise NotBuilt(f"its `architectures` names {preview(name)}")
    try:
        check_keys("config.json", config, (*family.spelling, *_HARMLESS), _ONLY)
    except UnknownTask as reason:
        raise NotBuilt(str(reason)) from None
    return Architecture(family, head, _settings(family, config))


def _settings(family: Family, config: Mapping[str, Any]) -> Settings:
    given = dict(family.defaults)
    if isinstance(labels := config.get("id2label"), dict) and labels:
        given["num_labels"] = len(labels)
    for key in (*family.spelling, *family.keys):
        if key in config:
            name, value = family.spelling.get(key, key), config[key]
            given[name] = (
                (value, value) if key in ("image_size", "patch_size") and isinstance(value, int) else value
            )
            try:
                msgspec.convert({name: given[name]}, Settings)
            except msgspec.ValidationError:
                raise NotBuilt(f"its config.json sets `{key}` to {preview(value)}") from None
    settings = msgspec.convert(given, Settings)
    if settings.hidden_size % settings.num_attention_heads:
        raise NotBuilt("its `num_attention_heads` does not divide its `hidden_size`")
    if family.layout == "roberta" and settings.pad_token_id is None:
        raise NotBuilt("its `pad_token_id` is null, and its positions are counted from that")
    return settings
