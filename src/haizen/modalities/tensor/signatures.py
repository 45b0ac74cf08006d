"""Which of a model's signatures answers a request that names none."""

from haizen.core.errors import BadInput
from haizen.core.predictor import DEFAULT_SIGNATURE, Description, Signature


def default_signature(description: Description) -> Signature:
    """Returns the default signature.

    If the model declares none, the first is used only if no other takes the same inputs.
    """
    first = description.signatures[0]
    if description.signatures[1:] and first.takes == "tensors" and first.name != DEFAULT_SIGNATURE:
        names = {spec.name for spec in first.inputs}
        alike = [each.name for each in description.signatures if {spec.name for spec in each.inputs} == names]
        if len(alike) > 1:
            raise BadInput(f"this model has no {DEFAULT_SIGNATURE}, so name a signature: {', '.join(alike)}")
    return first
