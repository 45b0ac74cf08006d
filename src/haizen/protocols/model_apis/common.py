"""What a route needs of a model. The front picks an endpoint by this, and a codec picks a signature."""

from collections.abc import Callable
from typing import NamedTuple

from haizen.core.bare_graph import how_to_give_a_task
from haizen.core.errors import BadInput
from haizen.core.predictor import Description, Signature


class Empty(BadInput):
    """A list of texts is empty. TEI gives this a status of its own."""


class Capability(NamedTuple):
    action: str  # It completes "the model does not ...".
    matches: Callable[[Signature], bool]

    def suits(self, description: Description) -> bool:
        return any(map(self.matches, description.signatures))

    def signature(self, name: str, description: Description) -> Signature:
        """Returns the first signature that has the capability. `name` is the model's, for the error."""
        for signature in description.signatures:
            if self.matches(signature):
                return signature
        raise wrong_kind(name, description, f"does not {self.action}")


EMBED = Capability("embed text", lambda each: (each.takes, each.gives) == ("text", "vector"))
RERANK = Capability("rerank", lambda each: (each.takes, each.name) == ("object", "rerank"))
CLASSIFY = Capability("classify text", lambda each: (each.takes, each.name) == ("text", "classify"))


def wrong_kind(name: str, description: Description, fault: str) -> BadInput:
    """Returns an error that says what the model is, and where to call it."""
    signature = description.signatures[0]
    if signature.takes == "tensors":
        return BadInput(f"the model {name!r} {fault}. {how_to_give_a_task(signature)}")
    if signature.takes in ("arguments", "request"):
        kind = "it is a function, a pipeline or a handler"
    elif signature.takes == "object":
        kind = f"its task is {signature.name}"
    else:
        kind = f"it takes {signature.takes} and gives {signature.gives}"
    return BadInput(f"the model {name!r} {fault}: {kind}, and it answers on /predict/{name}")
