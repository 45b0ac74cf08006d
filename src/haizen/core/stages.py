"""Where a request's time goes. Predictors claim stretches of it, and their lane adds those up."""

import threading

STAGES = ("queue", "decode", "engine", "encode", "handler")

Claim = tuple[str, float, float]  # A stage, and `time.perf_counter` at its start and its end.


class _Thread(threading.local):
    claims: list[Claim] | None = None


_thread = _Thread()


def spent(stage: str, started: float, ended: float) -> None:
    """Adds to the calling lane's batch, in place of any claims inside it. Other threads are ignored."""
    if (claims := _thread.claims) is not None:
        while claims and claims[-1][1] >= started:
            claims.pop()
        claims.append((stage, started, ended))


def collect() -> list[Claim]:
    """A new list, which gets this thread's claims from now on."""
    claims = _thread.claims = []
    return claims


def collected() -> list[Claim]:
    return [] if _thread.claims is None else _thread.claims
