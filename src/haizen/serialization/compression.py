"""gzip and deflate bodies."""

import re
import zlib

from haizen.core.errors import BadInput, TooLarge
from haizen.core.messages import Headers, Result, header
from haizen.core.settings import MB

_WINDOW_BITS = {b"gzip": 31, b"deflate": 15}
ENCODINGS = tuple(_WINDOW_BITS)
_REFUSED = re.compile(rb"q=0(\.0*)?\s*$")


def inflated(body: bytes, headers: Headers, limit: int) -> bytes:
    encoding = header(headers, b"content-encoding").lower()
    if encoding not in _WINDOW_BITS:
        return body
    inflater = zlib.decompressobj(_WINDOW_BITS[encoding])
    try:
        data = inflater.decompress(body, limit + 1)
    except zlib.error as error:
        raise BadInput(f"the body is not valid {encoding.decode()}: {error}") from None
    if len(data) > limit:
        raise TooLarge(f"the body inflates to more than the limit of {limit / MB:g} MB (--max-body-mb)")
    if not inflater.eof or inflater.unused_data:
        raise BadInput(f"the body is not one whole {encoding.decode()} stream")
    return data


def compressed(result: Result, headers: Headers) -> Result:
    """Compresses the result if the client accepts gzip or deflate."""
    for offer in header(headers, b"accept-encoding").lower().split(b","):
        if (encoding := offer.partition(b";")[0].strip()) in _WINDOW_BITS and not _REFUSED.search(offer):
            body = zlib.compress(result.body, 1, _WINDOW_BITS[encoding])
            return result._replace(body=body, headers=[*result.headers, (b"content-encoding", encoding)])
    return result
