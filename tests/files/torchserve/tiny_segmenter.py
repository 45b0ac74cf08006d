import torch


class TinySegmenter(torch.nn.Module):
    def forward(self, pixels):
        return {"out": pixels[:, :, ::56, ::56]}
