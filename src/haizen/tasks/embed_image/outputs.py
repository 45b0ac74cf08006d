"""Which of a graph's outputs is the picture's vector."""

import numpy as np

from haizen.core.tensors import Array, Tensors
from haizen.tasks.config_files import UnknownTask

_POOLED = ("image_embeds", "pooler_output")  # CLIP's projection comes first, since text is compared with it.
_TOKENS = "last_hidden_state"


def output_to_read(outputs: Tensors, pooling: str | None) -> str:
    """Chooses by transformers' names, or else the only output that has the right shape."""
    names, fits = ((_TOKENS,), _holds_tokens) if pooling else (_POOLED, _is_a_vector)
    fitting = [name for name, array in outputs.items() if array.dtype.kind == "f" and fits(array)]
    fitting = [name for name in names if name in fitting][:1] or fitting
    if len(fitting) == 1:
        return fitting[0]
    listed = ", ".join(f"{name!r} {list(array.shape)}" for name, array in outputs.items())
    if fitting:
        wanted = names[-1]
        raise UnknownTask(
            f"several of its outputs could be meant ({listed}); export one, or name it {wanted}"
        )
    if pooling:
        raise UnknownTask(f"--pooling needs a vector for each token, and it gives {listed}")
    if any(map(_holds_tokens, outputs.values())):
        raise UnknownTask(
            f"it has no trained pooler, and gives only {listed}. Its model card should say how those vectors "
            "become one: give --task embed-image with --pooling cls or --pooling mean, or --task tensors"
        )
    raise UnknownTask(f"it gives {listed}, and not one vector for each picture")


def _is_a_vector(array: Array) -> bool:
    """A convolutional model's pooled output keeps its spatial axes, each with a size of 1."""
    return array.ndim > 1 and len(array) == 1 and array.size == max(array.shape) > 1


def _holds_tokens(array: Array) -> bool:
    return array.ndim == 3 and len(array) == 1 and min(array.shape[1:]) > 1


def pooled(output: Array, pooling: str | None) -> Array:
    """Returns one picture's vector. It is a copy, so that it does not keep every token's in memory."""
    vector = output[0] if pooling == "cls" else output.mean(axis=0) if pooling == "mean" else output
    return vector.astype(np.float32).reshape(-1)
