"""What transformers' tokenizer classes build from a vocabulary, reproduced without transformers."""

import re
from typing import Any, Literal

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from haizen.artifacts.files import ModelFiles
from haizen.core.errors import SetupError, one_line

Kind = Literal["bert", "distilbert", "mpnet", "roberta", "xlmroberta", "camembert", "generic"]

# Each pattern matches the classes, and the model types that default to them, in lowercase and without dashes.
_KINDS: dict[str, Kind] = {
    "(mobile|squeeze|conv)?bert|electra|ernie": "bert",
    "distilbert": "distilbert",
    "mpnet": "mpnet",
    "roberta|bart": "roberta",
    "xlmroberta": "xlmroberta",
    "camembert": "camembert",
    "pretrained|tokenizersbackend": "generic",  # These take tokenizer.json as it is.
}
_WORD_PIECES = ("vocab.txt",)
VOCABULARY_FILES: dict[Kind | None, tuple[str, ...]] = {
    "bert": _WORD_PIECES,
    "distilbert": _WORD_PIECES,
    "mpnet": _WORD_PIECES,
    "roberta": ("vocab.json", "merges.txt"),
}
_BERTS_TOKENS = {f"{name}_token": f"[{name.upper()}]" for name in ("unk", "sep", "pad", "cls", "mask")}
_ROBERTAS_TOKENS = {
    "bos_token": "<s>", "eos_token": "</s>", "sep_token": "</s>", "cls_token": "<s>", "unk_token": "<unk>",
    "pad_token": "<pad>", "mask_token": "<mask>",
}  # fmt: skip


def kind_of(named: str) -> Kind | None:
    """Returns how the tokenizer of this class or model type is built, or None if that is not known."""
    name = re.sub(r"-|tokenizer(fast)?$", "", named.lower())
    return next((kind for pattern, kind in _KINDS.items() if re.fullmatch(pattern, name)), None)


def with_default_tokens(kind: Kind | None, settings: dict[str, Any]) -> dict[str, Any]:
    """Returns the settings with the special tokens that the class assumes."""
    defaults = {"roberta": _ROBERTAS_TOKENS, "mpnet": _ROBERTAS_TOKENS | {"unk_token": "[UNK]"}}
    settings = defaults.get(kind or "", _BERTS_TOKENS) | settings
    if kind == "mpnet" and isinstance(mask := settings["mask_token"], str):
        settings["mask_token"] = {"content": mask, "lstrip": True}
    return settings


def from_vocabulary(files: ModelFiles, kind: Kind, unknown: str | None) -> Tokenizer:
    """Returns the tokenizer of the kind's VOCABULARY_FILES, as yet without settings or special tokens."""
    paths = [files.path(name) for name in VOCABULARY_FILES[kind]]
    try:
        if kind == "roberta":
            affixes = {"continuing_subword_prefix": "", "end_of_word_suffix": ""}
            tokenizer = Tokenizer(models.BPE.from_file(*map(str, paths), **affixes))
            tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
            return tokenizer
        tokenizer = Tokenizer(models.WordPiece.from_file(str(paths[0]), unk_token=unknown))
    except Exception as error:  # The library raises nothing narrower.
        names = " or ".join(VOCABULARY_FILES[kind])
        raise SetupError(f"{files.source}: {names} is corrupt: {one_line(error)}") from error
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece()
    return tokenizer


def add_the_ends(tokenizer: Tokenizer, kind: Kind, start: str, separator: str) -> None:
    """Makes the tokenizer put these tokens around a text or a pair, as the class does."""
    ends: Any = [(token, tokenizer.token_to_id(token)) for token in (separator, start)]
    if kind in ("roberta", "mpnet"):
        tokenizer.post_processor = processors.RobertaProcessing(
            ends[0], ends[1], trim_offsets=True, add_prefix_space=False
        )
    else:
        single = f"{start}:0 $A:0 {separator}:0"
        tokenizer.post_processor = processors.TemplateProcessing(single, f"{single} $B:1 {separator}:1", ends)


def split_as_the_class_does(tokenizer: Tokenizer, kind: Kind | None, settings: dict[str, Any]) -> None:
    """RoBERTa's and XLM-RoBERTa's classes replace the steps that decide spaces and offsets."""
    if kind == "roberta":
        adds_a_space = bool(settings.get("add_prefix_space"))
        tokenizer.normalizer = None
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=adds_a_space)
        if isinstance(ends := tokenizer.post_processor, processors.RobertaProcessing):
            ends.trim_offsets, ends.add_prefix_space = bool(settings.get("trim_offsets", True)), adds_a_space
    elif kind in ("xlmroberta", "camembert"):
        normalizer = tokenizer.normalizer
        steps: Any = normalizer if isinstance(normalizer, normalizers.Sequence) else [normalizer]
        tokenizer.normalizer = next(
            (each for each in steps if isinstance(each, normalizers.Precompiled)), None
        )
        scheme = "always" if settings.get("add_prefix_space", True) else "never"
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
            [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace(prepend_scheme=scheme)]
        )
