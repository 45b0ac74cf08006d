"""Clients that each send numbers of their own, and keep what came back."""

import contextlib
import itertools
import threading
import time
from typing import Any, NamedTuple

import httpx

# It says where it ran, and takes long enough that a fault always finds requests in flight.
MODEL = """
import os, time

def predict(x: int):
    time.sleep(0.03)
    return {"twice": 2 * x, "node": os.environ.get("NODE")}
"""


class Exchange(NamedTuple):
    x: int
    started: float
    seconds: float
    status: int
    answer: Any

    @property
    def is_right(self):
        return self.status == 200 and self.answer["twice"] == 2 * self.x


@contextlib.contextmanager
def checked_load(url, clients=6):
    """Gives a list that grows while the block lasts."""
    exchanges, numbers, is_over = [], itertools.count(), threading.Event()

    def client():
        with httpx.Client(timeout=150) as connection:
            while not is_over.is_set():
                x, started = next(numbers), time.monotonic()
                try:
                    reply = connection.post(url, json=x)
                    outcome = reply.status_code, reply.json()
                except httpx.TransportError as error:
                    outcome = 0, repr(error)
                exchanges.append(Exchange(x, started, time.monotonic() - started, *outcome))

    threads = [threading.Thread(target=client) for _ in range(clients)]
    for thread in threads:
        thread.start()
    try:
        yield exchanges
    finally:
        is_over.set()
        for thread in threads:
            thread.join()


def nodes_among(exchanges):
    return {each.answer["node"] for each in exchanges if each.is_right}
