"""Check AWS Signature Version 4, as boto3 and the other AWS clients write it in a header."""

import calendar
import hashlib
import hmac
import re
import time
from urllib.parse import quote, unquote_to_bytes

from haizen.core.errors import Unauthorized
from haizen.core.messages import header
from haizen.server.transport.http.exchange import Exchange

SCHEME = b"AWS4-HMAC-SHA256"
_FORM = re.compile(
    SCHEME + rb" +Credential=([^/]{1,128})/(\d{8}/[^/]+/[^/]+/aws4_request), *"
    rb"SignedHeaders=([^,]+), *Signature=([0-9a-f]{64})"
)
_MAX_SKEW_SECONDS = 15 * 60


class Signature:
    def __init__(self, exchange: Exchange) -> None:
        """Makes all the checks that do not need the body."""
        self._exchange, headers = exchange, exchange.headers
        if not (found := _FORM.fullmatch(header(headers, b"authorization"))):
            raise Unauthorized("the Authorization header is not a whole SigV4 signature")
        self.access_id, self._credential_scope, self._signed, self._signature = found.groups()
        self._date = header(headers, b"x-amz-date")
        try:
            signed_at = calendar.timegm(time.strptime(self._date.decode(), "%Y%m%dT%H%M%SZ"))
        except ValueError:
            raise Unauthorized("a SigV4 signature needs X-Amz-Date, as in 20260131T120000Z") from None
        if abs(time.time() - signed_at) > _MAX_SKEW_SECONDS or self._date[:8] != self._credential_scope[:8]:
            raise Unauthorized("Signature expired: the request's time is over 15 minutes from the server's")
        # X-Amz-Target names the operation, and SageMaker's headers choose the model, so all must be signed.
        needed = {
            b"host",
            *(name for name, _ in headers if name.startswith((b"x-amz-target", b"x-amzn-sagem"))),
        }
        if unsigned := needed - set(self._signed.split(b";")):
            raise Unauthorized(f"the signature must cover the header {min(unsigned).decode('latin-1')[:100]}")

    def check(self, key: bytes, body: bytes) -> None:
        for part in self._credential_scope.split(b"/"):
            key = hmac.digest(key, part, "sha256")
        text = b"\n".join((SCHEME, self._date, self._credential_scope, _hashed(self._canonical(body))))
        if not hmac.compare_digest(hmac.digest(key, text, "sha256").hex().encode(), self._signature):
            raise Unauthorized("the signature does not match; the secret access key must be the haizen key")

    def _canonical(self, body: bytes) -> bytes:
        exchange = self._exchange
        pairs = (each.partition(b"=") for each in exchange.query.split(b"&") if each)
        query = sorted((_escaped(name), _escaped(value)) for name, _, value in pairs)
        headers = b"".join(
            b"%s:%s\n" % (name, b",".join(b" ".join(v.split()) for n, v in exchange.headers if n == name))
            for name in self._signed.split(b";")
        )
        path = quote(exchange.raw_path).encode()  # SigV4 escapes the path twice for every service but S3.
        start = exchange.method.encode(), path, b"&".join(map(b"=".join, query))
        return b"\n".join((*start, headers, self._signed, _hashed(body)))


def _escaped(text: bytes) -> bytes:
    return quote(unquote_to_bytes(text), safe="").encode()


def _hashed(data: bytes) -> bytes:
    return hashlib.sha256(data).hexdigest().encode()
