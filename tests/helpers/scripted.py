"""A predictor that does what each request's text tells it to, and answers with the batch that it saw."""

import os
import threading
import time
from pathlib import Path

from haizen.core.predictor import Description, Signature
from haizen.runtime.spreading import spread


class Scripted:
    def __init__(self, max_batch, batch_bytes=None):
        signatures = (Signature("script", "text", "vector"),)
        self.description = Description(signatures, max_batch, batch_bytes=batch_bytes)

    def predict(self, calls, alone):
        texts = [call.instances[0] for call in calls]
        if texts[0].startswith("spread"):
            return [_spread(call, alone) for call in calls]
        for call, text in zip(calls, texts, strict=True):
            order, _, argument = text.partition(" ")
            if order == "crash":
                os._exit(3)
            if order == "raise":
                raise ValueError("as ordered")
            if order == "await":
                while not Path(argument).exists() and call.is_wanted():
                    time.sleep(0.005)
        return [[{"text": text, "batch": texts, "alone": alone} for text in call.instances] for call in calls]


def _spread(call, alone):
    """Each instance "spread FILE" is a piece, which makes FILE.started and then waits for FILE."""

    def piece(text, alone):
        file = text.partition(" ")[2]
        Path(f"{file}.started").touch()
        # A piece that is told to hang reports no progress.
        while not Path(file).exists() and (file.endswith("hang") or call.is_wanted()):
            time.sleep(0.005)
        if file.endswith("raise"):
            raise ValueError("as ordered")
        return {"thread": threading.get_ident(), "alone": alone}

    return spread(piece, call.instances, alone, lambda text: 1)
