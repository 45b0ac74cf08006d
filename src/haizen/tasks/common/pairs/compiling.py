"""What the compiler needs of any task of a sequence classifier."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx

from haizen.core.tensors import Tensors
from haizen.tasks.common.classes.activation import fitted_to_the_graph
from haizen.tasks.common.classes.config import Classes
from haizen.tasks.common.text.config import TextSettings
from haizen.tasks.common.text.library import text_library
from haizen.tasks.library import Library

Pair = tuple[str, str]


def fitted_classes(classes: Classes, model: onnx.ModelProto, answers: Sequence[Tensors]) -> Classes:
    """Works like `fitted_to_the_graph`, for answers that each hold the logits of several rows."""
    rows = [row for each in answers for row in each["logits"].reshape(-1, len(classes.labels))]
    return fitted_to_the_graph(classes, model, [{"logits": row} for row in rows])


def text_cases(settings: TextSettings, tokenizer: Any) -> tuple[list[str], tuple[str, bool]]:
    """Returns awkward texts, and then one that is too long, with whether there is time to answer it."""
    *awkward, too_long = text_library(settings, tokenizer).cases
    return [text for text, _ in awkward], too_long


def pair_library(
    settings: TextSettings,
    tokenizer: Any,
    noun: str,
    cases: Sequence[tuple[Any, bool]],
    pairs_of: Callable[[Any], Sequence[Pair]],
    truncation: str = "longest_first",
) -> Library:
    """Returns a library that compares only inputs. An instance is a text, or is made into pairs."""
    plain = text_library(settings, tokenizer)

    def inputs(instance: Any) -> Tensors:
        if isinstance(instance, str):
            return plain.inputs(instance)
        rows = [
            tokenizer([pair], truncation=truncation, max_length=settings.max_tokens, return_tensors="np")
            for pair in pairs_of(instance)
        ]
        width = max(row["input_ids"].shape[1] for row in rows)
        # The rows are padded here, since the library's side and filler change no answer.
        return {
            name: np.concatenate(
                [_padded(row[name], width, settings.pad_id * (name == "input_ids")) for row in rows]
            )
            for name in rows[0]
        }

    return Library(plain.name, noun, cases, inputs, plain.inputs_differ)


def _padded(row: np.ndarray, width: int, filler: int) -> np.ndarray:
    return np.pad(row, ((0, 0), (0, width - row.shape[1])), constant_values=filler)
