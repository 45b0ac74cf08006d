"""Around a listener's routes, only while something observes them: each request's id, trail and status."""

from starlette.types import Message, Receive, Scope, Send

from haizen.api.routing import Profile
from haizen.core.errors import Cancelled
from haizen.serving.observer import Observer
from haizen.serving.trail import REQUEST_ID


class Observed:
    def __init__(self, profile: Profile, observer: Observer) -> None:
        self._profile, self._observer = profile, observer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # The query is left out, since some clients put a key there.
        trail = self._observer.begin(scope["scheme"], scope["method"], scope["path"], scope["headers"])
        trail.client = scope["client"][0] if scope["client"] else None

        async def send_with_the_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                trail.status = message["status"]
                others = [pair for pair in message["headers"] if pair[0] != REQUEST_ID]
                message["headers"] = [*others, (REQUEST_ID, trail.request_id.encode())]
            await send(message)

        try:
            await self._profile(scope, receive, send_with_the_id)
        except Exception:
            trail.status = 500
            raise
        finally:
            trail.status = trail.status or Cancelled.status
            trail.has_failed = trail.status >= 500
            trail.route = scope.get(Profile.PATTERN_KEY)
            self._observer.end(trail)
