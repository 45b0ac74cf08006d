"""A text model's tokenizer. transformers lets tokenizer_config.json override parts of tokenizer.json."""

import re
from collections.abc import Iterator
from typing import Any

from tokenizers import AddedToken, Tokenizer, normalizers

from haizen.artifacts.files import ModelFiles
from haizen.core.errors import SetupError, one_line
from haizen.tasks.common.text.config import TOKENIZER_FILE
from haizen.tasks.common.text.tokenizer_classes import (
    VOCABULARY_FILES,
    Kind,
    add_the_ends,
    from_vocabulary,
    kind_of,
    split_as_the_class_does,
    with_default_tokens,
)
from haizen.tasks.config_files import UnknownTask, check_keys, read_config

CONFIG_FILE = "tokenizer_config.json"
_NAMED_TOKENS = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_TOKEN_LISTS = ("additional_special_tokens", "extra_special_tokens", "model_specific_special_tokens")
_HONOURED = (
    *_NAMED_TOKENS, *_TOKEN_LISTS, "added_tokens_decoder", "tokenizer_class", "model_max_length", "max_len",
    "do_lower_case", "strip_accents", "keep_accents", "tokenize_chinese_chars", "add_prefix_space",
    "add_bos_token", "add_eos_token", "model_input_names", "trim_offsets",
)  # fmt: skip
_HARMLESS = (
    # Where the files came from, and how tokenizer.json was made from them.
    "name_or_path", "_name_or_path", "special_tokens_map_file", "tokenizer_file", "full_tokenizer_file",
    "vocab_file", "merges_file", "backend", "is_local", "local_files_only", "from_slow", "use_fast",
    "legacy", "processor_class", "transformers_version", "vocab_type", "unk_id", "extra_ids", "_commit_hash",
    # A lone text is never padded, and each call to the library sets its own truncation.
    "padding", "padding_side", "pad_to_multiple_of", "pad_token_type_id", "max_length", "stride",
    "truncation", "truncation_strategy",
    # Decoding and chats. sentence-transformers uses a chat template only if its own config says so.
    "clean_up_tokenization_spaces", "errors", "spaces_between_special_tokens",
    "chat_template", "use_default_system_prompt",
    # Only the Python tokenizers read these, and transformers uses tokenizer.json in their place.
    "do_basic_tokenize", "never_split",
    # transformers saves every argument that it was given, even one meant for the model or the download.
    "num_labels", "id2label", "label2id", "problem_type", "model_type", "return_tensors", "device_map",
    "from_pt", "from_tf", "cache_dir", "force_download", "revision", "token", "use_auth_token",
)  # fmt: skip
_ONLY = {
    "truncation_side": "right",
    "split_special_tokens": False,
    "init_inputs": None,
    "split_by_punct": False,
    "remove_space": True,
    "sp_model_kwargs": None,
    "wordpieces_prefix": "##",
    "clean_text": True,
    "auto_map": None,
}
# These classes, and models of these types, build their normalizer anew from BertTokenizer's settings.
_LIKE_BERT = re.compile(
    r"((distil|mobile|squeeze|conv)?bert|electra|ernie|funnel|mpnet)(tokenizer(fast)?)?", re.IGNORECASE
)


def tokenizer_settings(files: ModelFiles) -> dict[str, Any]:
    """Returns the tokenizer's settings. Raises UnknownTask for one that haizen cannot reproduce."""
    settings: dict[str, Any] = read_config(files, CONFIG_FILE)
    check_keys(CONFIG_FILE, settings, (*_HONOURED, *_HARMLESS), _ONLY)
    truncation = read_config(files, TOKENIZER_FILE).get("truncation") or {}
    if "truncation_side" not in settings and truncation.get("direction") == "Left":
        raise UnknownTask(f"its {TOKENIZER_FILE} truncates on the left")
    return settings


def tokenizer_class(files: ModelFiles, may_guess: bool = False) -> str:
    """Returns the tokenizer class or model type by which transformers would build the tokenizer.

    Without CONFIG_FILE transformers only guesses, so the result is then empty unless `may_guess` is set.
    """
    config, settings = read_config(files, "config.json"), read_config(files, CONFIG_FILE)
    named = settings.get("tokenizer_class") or config.get("tokenizer_class") or config.get("model_type")
    return str(named) if named and (may_guess or CONFIG_FILE in files.names) else ""


def has_a_tokenizer(files: ModelFiles) -> bool:
    """Whether the files hold a tokenizer that `read_tokenizer` can read without a guess."""
    return TOKENIZER_FILE in files.names or _has_the_vocabulary(files, kind_of(tokenizer_class(files)))


def input_names(files: ModelFiles) -> list[str] | None:
    """Returns the inputs that transformers' tokenizer gives the model, or None if its class is not known."""
    if names := read_config(files, CONFIG_FILE).get("model_input_names"):
        return list(names)
    if not (kind := kind_of(tokenizer_class(files, may_guess=True))):
        return None
    return ["input_ids", "attention_mask", *["token_type_ids"] * (kind == "bert")]


def read_tokenizer(files: ModelFiles, may_guess: bool = False) -> Tokenizer:
    """Loads the tokenizer as transformers would, without importing it.

    Raises UnknownTask if that is unclear. `may_guess` is passed to `tokenizer_class`.
    """
    kind = kind_of(named := tokenizer_class(files, may_guess))
    own, older = tokenizer_settings(files), read_config(files, "special_tokens_map.json")
    settings = older | own if "added_tokens_decoder" in own else own | older
    if TOKENIZER_FILE in files.names:
        tokenizer = _from_its_file(files)
        _add_the_tokens(tokenizer, settings, read_config(files, "added_tokens.json"))
    elif kind and _has_the_vocabulary(files, kind):
        settings = with_default_tokens(kind, settings)
        tokenizer = _from_its_vocabulary(files, kind, settings)
    else:
        raise UnknownTask(f"it has no {TOKENIZER_FILE}, and no vocabulary from which haizen can make one")
    if kind != "generic":
        if named:
            _override(tokenizer, settings, named)
            split_as_the_class_does(tokenizer, kind, settings)
        _check_the_text(tokenizer, settings)
        _check_the_ends(tokenizer, settings)
    return tokenizer


def _has_the_vocabulary(files: ModelFiles, kind: Kind | None) -> bool:
    return kind in VOCABULARY_FILES and set(VOCABULARY_FILES[kind]) <= set(files.names)


def _from_its_file(files: ModelFiles) -> Tokenizer:
    try:
        tokenizer = Tokenizer.from_str(files.path(TOKENIZER_FILE).read_text(encoding="utf-8-sig"))
    except Exception as error:  # The library raises nothing narrower.
        raise SetupError(f"{files.source}: {TOKENIZER_FILE} is corrupt: {one_line(error)}") from error
    tokenizer.no_padding()
    return tokenizer


def _from_its_vocabulary(files: ModelFiles, kind: Kind, settings: dict[str, Any]) -> Tokenizer:
    start, separator, unknown = (_content(settings[f"{name}_token"]) for name in ("cls", "sep", "unk"))
    if not (start and separator and unknown):
        raise UnknownTask("its tokenizer's `cls_token`, `sep_token` or `unk_token` is null")
    tokenizer = from_vocabulary(files, kind, unknown)
    older = read_config(files, "added_tokens.json")
    if "added_tokens_decoder" not in settings:
        special = {_content(token) for _, token in _special_tokens(settings)}
        for content in sorted(older, key=older.get):
            tokenizer.add_tokens([AddedToken(content, special=content in special)])
    _add_the_tokens(tokenizer, settings, older)
    add_the_ends(tokenizer, kind, start, separator)
    return tokenizer


def add_lowercasing(tokenizer: Tokenizer) -> None:
    """Adds lowercasing, as sentence-transformers does for `do_lower_case`. Special tokens keep their case."""
    steps = [tokenizer.normalizer] if tokenizer.normalizer else []
    tokenizer.normalizer = normalizers.Sequence([normalizers.Lowercase(), *steps])


def _contradiction(key: str) -> UnknownTask:
    return UnknownTask(
        f"its tokenizer's `{key}` contradicts its other files, which only transformers can settle"
    )


def _content(token: Any) -> str | None:
    content: str | None = token.get("content") if isinstance(token, dict) else token
    return content


def _add_the_tokens(tokenizer: Tokenizer, settings: dict[str, Any], older: dict[str, int]) -> None:
    listed = {
        int(number): _added_token(token)
        for number, token in (settings.get("added_tokens_decoder") or {}).items()
    }
    for number, token in sorted(listed.items()):
        tokenizer.add_tokens([token])
        if tokenizer.token_to_id(token.content) != number:
            raise _contradiction("added_tokens_decoder")
    if not listed and any(tokenizer.token_to_id(content) != number for content, number in older.items()):
        raise _contradiction("added_tokens.json")
    added = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    for key, token in _special_tokens(settings):
        if (content := _content(token)) is None or tokenizer.token_to_id(content) is None:
            raise _contradiction(key)
        if content not in added:
            tokenizer.add_tokens([_added_token(token, special=True)])
            added.add(content)


def _added_token(token: Any, **overrides: Any) -> AddedToken:
    fields: dict[str, Any] = token if isinstance(token, dict) else {"content": token}
    return AddedToken(**{key: value for key, value in (fields | overrides).items() if key != "__type"})


def _special_tokens(settings: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yields each special token, as a text or an object, with the key that names it."""
    for key in (*_NAMED_TOKENS, *_TOKEN_LISTS):
        given = settings.get(key) or []
        tokens = given.values() if key in _TOKEN_LISTS and isinstance(given, dict) else given
        yield from ((key, token) for token in ([given] if given and key in _NAMED_TOKENS else tokens))


def _override(tokenizer: Tokenizer, settings: dict[str, Any], named: str) -> None:
    normalizer, splitter = tokenizer.normalizer, tokenizer.pre_tokenizer
    if isinstance(normalizer, normalizers.BertNormalizer) and _LIKE_BERT.fullmatch(named):
        normalizer.lowercase = bool(settings.get("do_lower_case", True))
        normalizer.strip_accents = settings.get("strip_accents")
        normalizer.handle_chinese_chars = bool(settings.get("tokenize_chinese_chars", True))
    if settings.get("add_prefix_space") is not None and hasattr(splitter, "add_prefix_space"):
        splitter.add_prefix_space = bool(settings["add_prefix_space"])


def _check_the_text(tokenizer: Tokenizer, settings: dict[str, Any]) -> None:
    """Checks that the normalisation settings match what tokenizer.json does. transformers' classes differ in
    which settings they obey, so the result is certain only if both agree.
    """

    def normalised(text: str) -> str:
        return str(tokenizer.normalizer.normalize_str(text)) if tokenizer.normalizer else text

    strips_accents = normalised("é").isascii()
    found = {
        "do_lower_case": "a" in normalised("A"),
        "strip_accents": strips_accents,
        "keep_accents": not strips_accents,
    }
    if isinstance(tokenizer.normalizer, normalizers.BertNormalizer):
        found["tokenize_chinese_chars"] = tokenizer.normalizer.handle_chinese_chars
    elif splitter := tokenizer.pre_tokenizer:
        found["add_prefix_space"] = splitter.pre_tokenize_str(normalised("a"))[0][0] != "a"
    for key, value in found.items():
        if settings.get(key) not in (None, value):
            raise _contradiction(key)


def _check_the_ends(tokenizer: Tokenizer, settings: dict[str, Any]) -> None:
    """Checks that the start, end and unknown tokens match the settings, where transformers reads them."""
    encoding = tokenizer.encode("a")
    tokens, is_added = encoding.tokens or [""], encoding.special_tokens_mask or [0]
    for end, switch, names in ((0, "add_bos_token", "cls bos"), (-1, "add_eos_token", "sep eos cls")):
        if settings.get(switch) not in (None, bool(is_added[end])):
            raise _contradiction(switch)
        named = {f"{name}_token": _content(settings.get(f"{name}_token")) for name in names.split()}
        key = next(iter(named))
        if is_added[end] and named[key] and tokens[end] not in named.values():
            raise _contradiction(key)
    unknown = getattr(tokenizer.model, "unk_token", None)
    if unknown and _content(settings.get("unk_token")) not in (None, unknown):
        raise _contradiction("unk_token")
