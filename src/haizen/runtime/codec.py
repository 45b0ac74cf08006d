"""What a codec is, and where the worker finds one by name."""

import functools
from collections.abc import Callable
from typing import Any, Protocol

from haizen.core.bare_graph import advise_on_raw_input
from haizen.core.errors import HaizenError
from haizen.core.messages import NOTICE_PREFIX, Request, Result
from haizen.core.predictor import Call, Description
from haizen.core.registry import Registry
from haizen.serialization.progress import IS_WANTED

# An encoder takes a call's answers, or a list that holds one streamed piece.
Encode = Callable[[Call, list[Any]], Result]


class Codec(Protocol):
    """Decodes one protocol's requests and encodes its replies.

    A codec runs in the worker, and must be safe to call from several threads at once.
    """

    def decode(self, request: Request, description: Description) -> tuple[Call, Encode]:
        """The call, and the function that encodes its answers. Raises a HaizenError for bad input."""
        ...

    def encode_error(self, error: HaizenError) -> Result: ...


CODECS = Registry[Callable[[], Codec]]("codecs")


@functools.cache
def codec_named(name: str) -> Codec:
    return CODECS[name]()


def decode_call(
    codec: Codec, request: Request, description: Description, is_wanted: Callable[[], bool]
) -> tuple[Call, Encode]:
    """Decodes a request, polling `is_wanted` between the pieces of a long body so that it can be cancelled.

    The call that is returned carries the same `is_wanted`.
    """
    token = IS_WANTED.set(is_wanted)
    try:
        call, encode = codec.decode(request, description)
    except HaizenError as error:
        advise_on_raw_input(error, description)
        raise
    finally:
        IS_WANTED.reset(token)
    call.is_wanted = is_wanted
    return call, encode


def encode_answers(encode: Encode, call: Call, answers: list[Any]) -> Result:
    """The reply, with the call's notices as headers, so that no codec can leave them out."""
    token = IS_WANTED.set(call.is_wanted)
    try:
        result = encode(call, answers)
    finally:
        IS_WANTED.reset(token)
    if not call.notices:
        return result
    notices = {NOTICE_PREFIX + name.encode(): notice.encode() for name, notice in call.notices.items()}
    others = [pair for pair in result.headers if pair[0] not in notices]
    return result._replace(headers=[*others, *notices.items()])
