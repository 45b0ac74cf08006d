"""The deployment that answers for an endpoint while its first model is compiled."""

import math
from collections.abc import Callable

from haizen.core.predictor import Description
from haizen.host.log import EndpointLog
from haizen.server.scheduler.deployment import Deployment
from haizen.server.scheduler.replica import Replica


class EarlyDeployment(Deployment):
    """It is never ready, so readiness waits for the deployment that replaces it.

    Its one worker starts only once a client has asked for the model, so an unused server pays nothing.
    """

    _is_asked = _may_start = False

    @property
    def state(self) -> str:
        return "preparing"

    @property
    def takes_requests(self) -> bool:
        return self._refusal is None

    def offer(self, new_replica: Callable[[], Replica]) -> None:
        """Lets the worker load. Requests are still refused until `open`."""
        self.pool.new_replica, self._may_start = new_replica, True
        self._start_if_due()

    def open(self) -> None:
        if self._may_start and not self.is_retired:
            self._refusal = None
            EndpointLog(self.name).info("it answers in float32 from now on, while its builds are tried")

    def close_if_unused(self) -> None:
        """Call it when the compile has ended, since the chosen build then loads as soon as this one would."""
        if not self.pool.slots:
            self._close()

    def _close(self) -> None:
        self._may_start, self._refusal = False, self._refusal or "is still being prepared"

    def _start_if_due(self) -> None:
        if self._is_asked and self._may_start and not self.is_retired:
            self.pool.grow_to(1)

    def check_room(self, size: int, timeout: float = math.inf) -> None:
        self._is_asked = True
        self._start_if_due()
        super().check_room(size, timeout)

    def described(self) -> Description:
        """Some protocols read the description before they submit a request, so this counts as asking."""
        self._is_asked = True
        self._start_if_due()
        return super().described()

    def on_failing(self) -> None:
        """A worker that cannot start is given up, and the compile goes on."""
        super().on_failing()
        self._close()
        if self.pool.slots:
            EndpointLog(self.name).warning(f"it answers only once it is compiled, as it {self.pool.refusal}")
            self.pool.retire(self.pool.slots)
