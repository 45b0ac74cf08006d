"""What the routes and the codec of Hugging Face's APIs share."""

from haizen.core.errors import BadInput, HaizenError
from haizen.core.messages import Result, json_result, with_advice
from haizen.protocols.model_apis.common import Empty

CODEC = "huggingface"
# This is the codec's method for POST /hf/NAME. Its other methods are the names of TEI's routes.
OWN_TASK = "own task"
_TYPES = {429: "Overloaded", 503: "Unhealthy"}


def error_reply(error: HaizenError, **more: str) -> Result:
    """Returns an error in TEI's form, which InferenceClient reads too.

    A model's failure stays a 500, where TEI has 424, so that canaries and alerts count it.
    """
    status = error.status
    kind = _TYPES.get(status, "Backend" if status >= 500 else "Validation")
    if isinstance(error, Empty):
        kind = "Empty"
    elif isinstance(error, BadInput):
        status = 422
    return with_advice(json_result({"error": str(error), "error_type": kind, **more}, status))
