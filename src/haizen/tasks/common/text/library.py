"""Runs a text model's own library on texts, for comparison. The library is imported lazily."""

from collections.abc import Callable
from typing import Any

import numpy as np

from haizen.artifacts.files import ModelFiles
from haizen.core.errors import SetupError, one_line
from haizen.core.tensors import Tensors
from haizen.tasks.common.text.config import TextSettings
from haizen.tasks.common.text.text_config import wants_lowercase
from haizen.tasks.common.text.tokenizer_config import add_lowercasing
from haizen.tasks.library import Library

LOCAL_ONLY: dict[str, Any] = {"local_files_only": True, "trust_remote_code": False}
# Case, accents, scripts, spacing and special tokens are where tokenizers' settings differ.
AWKWARD_TEXTS = (
    "The Café's ÜBER-naïve owner didn't pay $1,234.50 (again)!",
    "  東京は雨です。\tΓ\u0397Σ  Привет 🙄 \uff21ﬁ\n",
    "a [SEP] b </s> c <mask> d [MASK] <|endoftext|>",
)
LIBRARY_TOLERANCE = 1e-3  # How far a score may be from the library's own.
_LONGEST_ANSWERED = 512  # In tokens. A longer text would add seconds to the compile.


def load_tokenizer(files: ModelFiles) -> tuple[Any, str]:
    """Returns transformers' tokenizer, and the text of an equivalent tokenizer.json."""
    import transformers

    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(files.root, **LOCAL_ONLY)
        backend = tokenizer.backend_tokenizer
    except Exception as error:
        raise SetupError(
            f"transformers cannot load the tokenizer of {files.source}: {one_line(error)}"
        ) from error
    if wants_lowercase(files):
        add_lowercasing(backend)
    return tokenizer, backend.to_str()


def text_library(
    settings: TextSettings,
    tokenizer: Any,
    name: str = "transformers",
    answer: Callable[[str], Any] | None = None,
) -> Library:
    limit = settings.max_tokens

    def inputs(text: str) -> Tensors:
        return dict(
            tokenizer([settings.prefix + text], truncation=True, max_length=limit, return_tensors="np")
        )

    cases = [*((text, True) for text in AWKWARD_TEXTS), (text_longer_than(limit), limit <= _LONGEST_ANSWERED)]
    return Library(name, "text", cases, inputs, tokens_differ, answer)


def text_longer_than(tokens: int) -> str:
    return " ".join(["It starts well."] + ["Then it gets worse."] * min(tokens // 3, 10_000))


def tokens_differ(ours: Tensors, theirs: Tensors) -> str | None:
    for name, found in ours.items():
        # A model that is given no token types takes zeros, and one that is given no mask takes ones.
        wanted = theirs.get(name, np.full_like(found, name == "attention_mask"))
        if not np.array_equal(found, wanted):
            return f"its {name} are {found[0, :24].tolist()}, not {wanted[0, :24].tolist()}"
    return None
