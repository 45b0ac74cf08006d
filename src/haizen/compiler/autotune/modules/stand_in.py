"""Replaces a module's `forward` in such a way that the handler sees no difference in the module."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from haizen.compiler.autotune.modules.walk import OURS


def put_in_front(module: Any, answer: Callable[[tuple[Any, ...], dict[str, Any]], Any]) -> Callable[..., Any]:
    """Routes the module's calls to `answer`, and returns its original `forward`."""
    original, own = module.forward, vars(module)
    had = {name: own[name] for name in OURS if name in own}

    def state_without_us() -> Any:
        """Returns the module's state without haizen's attributes, so a copy or a pickle is a plain module."""
        kind: Any = type(module)
        state = kind.__getstate__(module)
        return (
            {name: each for name, each in state.items() if name not in OURS} | had
            if type(state) is dict
            else state
        )

    state_without_us.is_haizens = True  # type: ignore[attr-defined]
    own["forward"] = _Forward(original, answer)
    if not isinstance(module, torch.jit.ScriptModule):
        own["__getstate__"] = state_without_us
    return original  # type: ignore[no-any-return]


class _Forward:
    is_haizens = True

    def __init__(self, original: Any, answer: Callable[[tuple[Any, ...], dict[str, Any]], Any]) -> None:
        functools.update_wrapper(self, original, updated=())
        self._answer = answer

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._answer(args, kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("__wrapped__"), name)
