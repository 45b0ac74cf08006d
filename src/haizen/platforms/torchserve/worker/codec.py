"""The bodies of TorchServe's inference routes."""

from haizen.core.errors import HaizenError
from haizen.core.messages import Reply, Request, Result
from haizen.core.predictor import Call, Description
from haizen.platforms.torchserve.errors import Refusal, error_reply
from haizen.platforms.torchserve.messages import RAISED_STATUS
from haizen.platforms.torchserve.worker.failures import HandlerFailed
from haizen.runtime.codec import Encode, codec_named


class TorchServeCodec:
    def decode(self, request: Request, description: Description) -> tuple[Call, Encode]:
        signature = description.signatures[0]
        if signature.takes == "request":
            return Call(signature, [request], {}, may_stream=True), _encode
        # Any other model answers as it does on /predict.
        headers = [(name.lower(), value) for name, value in request.headers]
        return codec_named("native").decode(request._replace(headers=headers), description)

    def encode_error(self, error: HaizenError) -> Result:
        if not isinstance(error, HandlerFailed):
            return error_reply(error)
        if error.refusal.status != 413:
            return error_reply(error.refusal)
        result = error_reply(Refusal(507, error.refusal.kind, error.refusal.message))
        return result._replace(headers=[*result.headers, (RAISED_STATUS, b"413")])


def _encode(call: Call, answers: list[Reply]) -> Result:
    return Result(*answers[0][:3])
