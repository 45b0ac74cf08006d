"""A handler that runs the Python that it is sent, beside modules that tell when PyTorch runs them."""

import functools
import time
import warnings
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import nn


class RanOnPyTorch(Warning):
    pass


shown = []
warnings.simplefilter("always", RanOnPyTorch)
warnings.showwarning = lambda message, kind, *where: shown.append(kind)


def on_pytorch():
    """No graph holds these, so a build is sure to be faster, and leaves no mark."""
    warnings.warn("it ran", RanOnPyTorch, stacklevel=1)
    sum(range(1_500_000))


class Answer(NamedTuple):
    scores: torch.Tensor
    extra: dict


class Settings:
    factor = 1.0

    def apply(self, y, more):
        return y * self.factor * more.factor


@dataclass(slots=True)
class Slots:
    factor: float = 1.0


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Dropout(), nn.Linear(16, 4))
        self.scale, self.labels = 1.0, ["a", "b", "c", "d"]
        self.slots = Slots()
        self.adjust = functools.partial(Settings().apply, more=Slots())
        with torch.inference_mode():
            self.offsets = torch.zeros(4, 4)
        self.eval()

    def forward(self, x, twice=False):
        on_pytorch()
        y = self.adjust(self.layers(x)) * self.scale * self.slots.factor + self.offsets.sum(0)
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


class Echoing(Net):
    def forward(self, x):
        return super().forward(x)._replace(extra={"given": x})


class Timed(Net):
    def forward(self, x):
        return super().forward(x if time.time() % 3600 < 1800 else -x)


class Precise(Net):
    """Its times need 64 bits."""

    def forward(self, start, end):
        seconds = end.double() / 1000 - start.double() / 1000
        row = nn.functional.embedding(start[:, 0] % 123, self.layers[0].weight)
        return super().forward(torch.cat([seconds.float(), (end % 1000).float() / 1000], 1) + row)


class Ranking(Net):
    def forward(self, x):
        return super().forward(x.round().sort().indices.float())


class OneHot(Net):
    def forward(self, x):
        return super().forward(nn.functional.one_hot(x[:, 0].long(), 8).float())


class Dividing(Net):
    def forward(self, x):
        return super().forward((7 // (x + 1).long()).float())


class OneBased(Net):
    def forward(self, x):
        return super().forward(nn.functional.embedding((x[:, 0] + 1).long() - 1, self.layers[0].weight))


class Padded(Net):
    def __init__(self):
        super().__init__()
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 1).eval()

    def forward(self, x):
        tokens = x.expand(1, 3, 8)
        return super().forward(self.encoder(tokens, src_key_padding_mask=tokens[..., 0] < 0).mean(1))


class Viewing(Net):
    def forward(self, x):
        y = super().forward(x).scores.reshape(2, 2)
        return Answer(y.T, {"same": y, "column": y[:, 1], "spread": y.sum().expand(3)})


space = {"torch": torch, "net": Net(), "Settings": Settings} | {
    kind.__name__: kind for kind in (Net, *Net.__subclasses__())
}


def predict(code: str) -> dict:
    """The last line is an expression."""
    *statements, expression = code.strip().splitlines()
    exec("\n".join(statements), space)
    shown.clear()
    value = eval(expression, space)
    return {"value": value, "on_pytorch": RanOnPyTorch in shown}
