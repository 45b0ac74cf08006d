"""A modelFile: one class, built with no arguments."""

import torch


class TinyNet(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.features = torch.nn.Conv2d(3, 8, 5, stride=4)
        self.head = torch.nn.Linear(8 * 4 * 4, 10)

    def forward(self, pixels):
        pooled = torch.nn.functional.avg_pool2d(self.features(pixels).relu(), 13)
        return self.head(pooled.flatten(1))
