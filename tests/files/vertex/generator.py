"""A small generator with the kinds of layer that AnimeGANv2 has."""

import torch
from torch import nn
from torch.nn import functional


def _block(given, made, stride=1):
    convolution = nn.Conv2d(given, made, 3, stride, bias=False)
    return nn.Sequential(nn.ReflectionPad2d(1), convolution, nn.GroupNorm(1, made), nn.LeakyReLU(0.2))


class Generator(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.down, self.middle, self.up = _block(3, 8, 2), _block(8, 8, 2), _block(8, 8)
        self.out = nn.Conv2d(8, 3, 1)

    def forward(self, x):
        half = self.down(x)
        y = functional.interpolate(self.middle(half), half.size()[-2:], mode="bilinear", align_corners=True)
        y = functional.interpolate(self.up(y), x.size()[-2:], mode="bilinear", align_corners=True)
        return torch.tanh(self.out(y))
