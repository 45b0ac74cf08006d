"""What a codec is, and where the worker finds one by name."""

import functools
import pkgutil
from collections.abc import Callable
from typing import Any, Protocol

from haizen.core.errors import HaizenError
from haizen.core.messages import Request, Result
from haizen.core.plugs import plug
from haizen.core.predictor import Call, Description

_CODECS = {
    "native": "haizen.codecs.native:NativeCodec",
    "verbatim": "haizen.codecs.verbatim:VerbatimCodec",
    "step": "haizen.pipelines.packing:StepCodec",
}

# Takes a call's answers, or a list of one streamed piece.
Encode = Callable[[Call, list[Any]], Result]


class Codec(Protocol):
    """One protocol's bodies. It runs in the worker, on several threads at once."""

    def decode(self, request: Request, description: Description) -> tuple[Call, Encode]:
        """The call, and the function that encodes its answers. Raises a HaizenError for bad input."""
        ...

    def encode_error(self, error: HaizenError) -> Result: ...


@functools.cache
def codec_named(name: str) -> Codec:
    codec: Codec = pkgutil.resolve_name(_CODECS.get(name) or plug("CODECS", name))()
    return codec
