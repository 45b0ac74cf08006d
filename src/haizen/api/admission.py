"""Find the key that an HTTP request carries, and have it checked."""

from starlette.types import Message, Receive, Scope

from haizen.api.exchange import IS_READ, BodyReader
from haizen.api.sigv4 import SCHEME, Signature
from haizen.core.messages import header
from haizen.serving.keys import Keys, Need


class Admission:
    def __init__(self, keys: Keys, bodies: BodyReader) -> None:
        self.keys, self._bodies = keys, bodies

    async def admit(self, scope: Scope, receive: Receive, need: Need) -> Receive:
        """Returns where the route is to read the body, which a signature's check has already read."""
        keys, authorization = self.keys, header(scope["headers"], b"authorization")
        if not authorization.startswith(SCHEME):
            keys.admit(keys.bearer(authorization), need)
            return receive
        signature = Signature(scope)
        key, signer = keys.signer(signature.access_id)
        self._bodies.check_size(int(header(scope["headers"], b"content-length") or 0))
        unread = [await self._bodies.read(receive)]
        scope[IS_READ] = True
        signature.check(signer, unread[0])
        keys.admit(key, need)

        async def again() -> Message:
            return (
                {"type": "http.request", "body": unread.pop(), "more_body": False}
                if unread
                else await receive()
            )

        return again
