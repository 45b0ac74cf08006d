"""Around a listener's routes, only while something observes them: each request's id, trail and status."""

from haizen.core.errors import Cancelled
from haizen.server.telemetry.observer import Observer
from haizen.server.transport.http.exchange import Turn
from haizen.server.transport.routing import Profile


class Observed:
    def __init__(self, profile: Profile, observer: Observer) -> None:
        self._profile, self._observer = profile, observer

    async def __call__(self, turn: Turn) -> None:
        # The query is left out, since some clients put a key there.
        trail = self._observer.begin(turn.line.scheme, turn.method, turn.path, turn.headers)
        trail.client = turn.line.client[0] if turn.line.client else None
        turn.request_id = trail.request_id.encode()
        try:
            await self._profile(turn)
        except Exception:
            trail.status = 500
            raise
        finally:
            trail.status = trail.status or turn.status or Cancelled.status
            trail.has_failed = trail.status >= 500
            trail.route = turn.route
            self._observer.end(trail)
