"""What every reply of Cohere's has beside its answer."""

from typing import Any
from uuid import uuid4

from haizen.core.messages import Result
from haizen.core.predictor import Call
from haizen.protocols.model_apis.worker.bodies import json_reply, warnings_of


def reply_with(answer: dict[str, Any], call: Call, version: str, billed: dict[str, int]) -> Result:
    """Nothing is billed, but Cohere's client adds up `billed_units` when it joins the replies of a batch."""
    meta: dict[str, Any] = {
        "api_version": {"version": version},
        "billed_units": billed,
        "tokens": {"input_tokens": call.tokens},
    }
    if warnings := warnings_of(call):
        meta["warnings"] = warnings
    return json_reply({"id": str(uuid4()), **answer, "meta": meta})
