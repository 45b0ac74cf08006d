"""How many of the waiting requests a free lane takes."""

from haizen.core.predictor import Description
from haizen.server.scheduler.queue import RequestQueue


def fair_share(description: Description, requests: int, lanes: int) -> int:
    """Returns the most requests for one batch, of all those that are waiting or running.

    A model with `batch_bytes` takes many small requests at once. If one lane took all that wait, the others
    would be left with single ones. So there is a share for each lane, and one more that is waiting when a
    lane ends its batch.
    """
    if not description.batch_bytes or lanes < 2:
        return description.max_batch
    return min(-(-requests // (lanes + 1)), description.max_batch)


def usual_size(description: Description, queue: RequestQueue) -> int:
    """Returns about how many of the waiting requests fill a batch."""
    if not description.batch_bytes or not queue.bytes:
        return description.max_batch
    return min(max(description.batch_bytes * len(queue) // queue.bytes, 1), description.max_batch)
