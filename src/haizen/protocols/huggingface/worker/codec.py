"""Hugging Face's codec, which hands each body to the reader of its route."""

from haizen.core.errors import HaizenError
from haizen.core.messages import Request, Result, Target
from haizen.core.predictor import Call, Description
from haizen.protocols.huggingface.common import OWN_TASK, error_reply
from haizen.protocols.huggingface.worker import tei
from haizen.protocols.huggingface.worker.own_task import decode_own_task
from haizen.protocols.model_apis.worker.bodies import read_object
from haizen.runtime.codec import Encode

_TEI_READERS = {
    "embed": tei.decode_embed,
    "similarity": tei.decode_similarity,
    "rerank": tei.decode_rerank,
    "predict": tei.decode_predict,
}


class HuggingFaceCodec:
    def decode(self, request: Request, description: Description) -> tuple[Call, Encode]:
        target = Target.of(request)
        if target.method == OWN_TASK:
            return decode_own_task(target.name, description, request)
        return _TEI_READERS[target.method](target.name, description, read_object(request.body, target.name))

    def encode_error(self, error: HaizenError) -> Result:
        return error_reply(error)
