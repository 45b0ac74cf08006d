"""Find the key that an HTTP request carries, and have it checked."""

from haizen.core.messages import header
from haizen.server.state.keys import Keys, Need
from haizen.server.transport.bodies import BodyReader
from haizen.server.transport.http.exchange import Exchange
from haizen.server.transport.sigv4 import SCHEME, Signature


class Admission:
    def __init__(self, keys: Keys, bodies: BodyReader) -> None:
        self.keys, self._bodies = keys, bodies

    async def admit(self, exchange: Exchange, need: Need) -> None:
        keys, authorization = self.keys, header(exchange.headers, b"authorization")
        if not authorization.startswith(SCHEME):
            keys.admit(keys.bearer(authorization), need)
            return
        signature = Signature(exchange)
        key, signer = keys.signer(signature.access_id)
        self._bodies.check_size(int(header(exchange.headers, b"content-length") or 0))
        signature.check(signer, await self._bodies.read(exchange))
        keys.admit(key, need)
