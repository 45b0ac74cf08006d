"""A handler that runs the Python that it is sent, beside modules that tell when PyTorch runs them."""

import os
import time
from typing import NamedTuple

import torch
from torch import nn


def on_pytorch():
    """No graph holds these, so a build is sure to be faster, and leaves no mark."""
    os.environ["RAN_ON_PYTORCH"] = "yes"
    time.sleep(0.04)


class Answer(NamedTuple):
    scores: torch.Tensor
    extra: dict


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Dropout(), nn.Linear(16, 4))
        self.scale, self.labels = 1.0, ["a", "b", "c", "d"]
        self.eval()

    def forward(self, x, twice=False):
        on_pytorch()
        y = self.layers(x) * self.scale
        return Answer(y * 2 if twice else y, {"best": y.argmax(-1), "none": None})


class Branching(Net):
    def forward(self, x):
        return super().forward(x if x.sum() > 0 else -x)


class Noisy(Net):
    def forward(self, x):
        return super().forward(x + torch.randn_like(x))


class Consuming(Net):
    def forward(self, x):
        return super().forward(x.mul_(2))


class Counting(Net):
    def forward(self, x):
        self.scale += 1
        return super().forward(x)


space = {"torch": torch, "net": Net()} | {kind.__name__: kind for kind in (Net, *Net.__subclasses__())}


def predict(code: str) -> dict:
    """The last line is an expression."""
    *statements, expression = code.strip().splitlines()
    exec("\n".join(statements), space)
    os.environ.pop("RAN_ON_PYTORCH", None)
    value = eval(expression, space)
    return {"value": value, "on_pytorch": "RAN_ON_PYTORCH" in os.environ}
