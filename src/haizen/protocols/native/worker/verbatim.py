"""A codec that passes the request and the reply unchanged, for a predictor that only the front calls."""

from haizen.core.errors import HaizenError
from haizen.core.messages import Request, Result, error_result
from haizen.core.predictor import Call, Description
from haizen.protocols.native.worker.handlers import encode_reply
from haizen.runtime.codec import Encode


class VerbatimCodec:
    def decode(self, request: Request, description: Description) -> tuple[Call, Encode]:
        return Call(description.signatures[0], [request], {}), encode_reply

    def encode_error(self, error: HaizenError) -> Result:
        return error_result(error)
