"""A predictor that does what each request's text tells it to, and answers with the batch that it saw."""

import os
import time
from pathlib import Path

from haizen.core.predictor import Description, Signature


class Scripted:
    def __init__(self, max_batch):
        self.description = Description((Signature("script", "text", "vector"),), max_batch)

    def predict(self, calls, alone):
        texts = [call.instances[0] for call in calls]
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
