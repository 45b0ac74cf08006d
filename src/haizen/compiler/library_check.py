"""Check a task against the model's own library, from a text or an image file to the answer."""

import io
from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image

from haizen.compiler.importers.base import Library
from haizen.compiler.reference import Reference
from haizen.core.errors import SetupError, one_line
from haizen.core.tensors import Tensors
from haizen.tasks.base import Task
from haizen.tasks.config import ClassifyImageConfig, ClassifyTextConfig, DetectConfig, EmbedConfig, TaskConfig

# Case, accents, scripts, spacing and special tokens are where tokenizers' settings differ.
_TEXTS = (
    "The Café's ÜBER-naïve owner didn't pay $1,234.50 (again)!",
    "  東京は雨です。\tΓ\u0397Σ  Привет 🙄 \uff21ﬁ\n",
    "a [SEP] b </s> c <mask> d [MASK] <|endoftext|>",
)
_PICTURE_SIZES = ((331, 250), (187, 402))  # Wide and tall, with odd margins around a crop.
_LONGEST_ANSWERED = 512  # In tokens. A longer text would add seconds to the compile.
_LEVELS = 1.5  # Of 255.
_TOLERANCE = 2e-3


def check_library(load: Callable[[], Library], config: TaskConfig, reference: Reference, task: Task) -> str:
    """Raises a SetupError if the two differ, and otherwise returns a note for the report."""
    try:
        library = load()
    except Exception as error:
        # Every setting in the files is honoured or refused already, and this is only a second check.
        return f"The model's library cannot load it, so nothing was compared with it: {one_line(error, 160)}"
    instances = _instances(config)
    for instance, is_answered in instances:
        feeds = reference.exact_feeds(instance)
        try:
            inputs = library.inputs(instance)
            answer = library.answer(instance) if library.answer and is_answered else None
        except Exception as error:
            return f"{library.name} cannot run it, so the comparison was cut short: {one_line(error, 160)}"
        found = _difference_of_inputs(reference.graph_feeds(feeds), inputs, config)
        if not found and answer is not None:
            found = _difference_of_answers(
                task.present(reference.answer(feeds), {"top_k": len(answer)}), answer
            )
        if found:
            what = f"the text {instance[:40]!r}" if isinstance(instance, str) else "a made-up photo"
            raise SetupError(f"haizen does not answer as {library.name} does: for {what}, {found}")
    compared = "inputs and answers" if library.answer else "inputs"
    kind = "texts" if isinstance(instances[0][0], str) else "photos"
    return f"The graph's {compared} match those of {library.name} on {len(instances)} {kind}."


def _instances(config: TaskConfig) -> list[tuple[Any, bool]]:
    """Each with whether its answer is compared too."""
    if isinstance(config, ClassifyTextConfig | EmbedConfig):
        limit = config.text.max_tokens
        too_long = " ".join(["It starts well."] + ["Then it gets worse."] * min(limit // 3, 10_000))
        return [*((text, True) for text in _TEXTS), (too_long, limit <= _LONGEST_ANSWERED)]
    random, files = np.random.default_rng(0), []
    for size in _PICTURE_SIZES:
        noise = Image.fromarray(random.integers(0, 256, (48, 48, 3), np.uint8))
        noise.resize(size).save(stream := io.BytesIO(), "PNG")
        files.append((stream.getvalue(), True))
    return files


def _difference_of_inputs(ours: Tensors, theirs: Tensors, config: TaskConfig) -> str | None:
    if isinstance(config, ClassifyImageConfig | DetectConfig):
        (found,), (wanted,) = ours.values(), theirs.values()
        if found.shape != wanted.shape:
            return f"its pixels are {list(found.shape)}, not {list(wanted.shape)}"
        std = config.std if isinstance(config, DetectConfig) else config.image.std
        levels = np.abs(found - wanted).max() * min(std)
        return None if levels <= _LEVELS else f"its pixels differ by up to {levels:.0f} levels of 255"
    for name, found in ours.items():
        # A model that is given no token types takes zeros, and one that is given no mask takes ones.
        wanted = theirs.get(name, np.full_like(found, name == "attention_mask"))
        if not np.array_equal(found, wanted):
            return f"its {name} are {found[0, :24].tolist()}, not {wanted[0, :24].tolist()}"
    return None


def _difference_of_answers(presented: list[Any], wanted: np.ndarray) -> str | None:
    found = np.array([each["score"] if isinstance(each, dict) else each for each in presented])
    if found.shape != wanted.shape:
        return f"its answer has {len(found)} numbers, not {len(wanted)}"
    worst = int(np.abs(found - wanted).argmax())
    if abs(found[worst] - wanted[worst]) <= _TOLERANCE * max(np.abs(wanted).max(), 0.1):
        return None
    return f"it gives {found[worst]:.4g} in place of {wanted[worst]:.4g}"
