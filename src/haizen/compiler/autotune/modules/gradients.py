"""Lets a handler that forgot `no_grad` use the build, and still get gradients if it asks for them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from haizen.compiler.autotune.modules.calls import tensors_in


def with_gradients(
    outputs: Sequence[Any], needed: Sequence[bool], weights: Sequence[Any], original: Callable[[], Any]
) -> Sequence[Any]:
    """Attaches the outputs to autograd.

    `original` reruns the module, and is called only for a backward pass.
    """
    return _OnDemand.apply((outputs, needed, original), *weights)  # type: ignore[no-any-return]


class _OnDemand(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, given: Any, *weights: Any) -> tuple[Any, ...]:
        outputs, context.needed, context.original = given
        context.weights = weights
        context.mark_non_differentiable(
            *[each for each, need in zip(outputs, context.needed, strict=True) if not need]
        )
        return tuple(outputs)

    @staticmethod
    def backward(context: Any, *gradients: Any) -> tuple[Any, ...]:
        is_of_a_higher_order = torch.is_grad_enabled()
        with torch.enable_grad():
            triples = zip(tensors_in(context.original()), gradients, context.needed, strict=True)
            outputs, given = zip(
                *[(output, gradient) for output, gradient, need in triples if need], strict=True
            )
        found = torch.autograd.grad(
            outputs, context.weights, given, create_graph=is_of_a_higher_order, allow_unused=True
        )
        return None, *found
