"""Record where a request's time goes. Predictors report spans of time, and their lane adds them up."""

import threading

STAGES = ("queue", "decode", "engine", "encode", "handler")

Claim = tuple[str, float, float]  # A stage, and `time.perf_counter` at its start and its end.


class _Thread(threading.local):
    claims: list[Claim] | None = None


_thread = _Thread()


def spent(stage: str, started: float, ended: float) -> None:
    """Records a span for the calling lane's batch, replacing any spans that lie inside it.

    A call from a thread that is not a lane is ignored.
    """
    if (claims := _thread.claims) is not None:
        while claims and claims[-1][1] >= started:
            claims.pop()
        claims.append((stage, started, ended))


def collect() -> list[Claim]:
    """Returns a new list, which receives this thread's spans from now on."""
    claims = _thread.claims = []
    return claims


def collected() -> list[Claim]:
    return [] if _thread.claims is None else _thread.claims
