"""What Konduit's routes in the front and its codec in the worker share."""

from haizen.core.errors import HaizenError
from haizen.core.messages import Result, error_result
from haizen.core.predictor import Description

CODEC = "konduit"
CONFIG_KEY = "konduit"  # This key of a description's schemas holds the reply to GET /config.
DEFAULT = "default"  # The name of an input or an output that was given none.
INPUT_FORMATS = ("json", "numpy", "nd4j", "image", "arrow")
OUTPUT_FORMATS = ("json", "numpy", "nd4j", "arrow")
PREDICTION_TYPES = ("raw", "classification", "regression")


def error_reply(error: HaizenError) -> Result:
    """Answers in plain text: the 2019 client ignores the status, and would take JSON for a prediction."""
    advice = [pair for pair in error_result(error).headers if pair[0] != b"content-type"]
    kind = [(b"content-type", b"text/plain; charset=utf-8"), (b"x-content-type-options", b"nosniff")]
    return Result(error.status, kind + advice, f"error: {error}\n".encode(errors="replace"))


def usual_format(description: Description) -> str:
    """Returns the reply's format for a route that names a prediction type instead of a format."""
    if config := description.schemas.get(CONFIG_KEY):
        return str(config["servingConfig"]["outputDataFormat"]).lower()
    return "numpy" if description.signatures[0].gives == "tensors" else "json"
