import torch


class Colours(torch.nn.Module):
    """Names a photo's strongest channel, slowly."""

    def __init__(self):
        super().__init__()
        self.weights = torch.nn.Parameter(torch.zeros(3, 3))

    def forward(self, pixels):
        sum(range(1_500_000))
        return torch.nn.functional.pad(pixels.mean((2, 3)) @ self.weights, (0, 2), value=-9.0)
