import torch


class TinyDetector(torch.nn.Module):
    def forward(self, images):
        boxes = torch.tensor([[0.0, 1.0, 2.0, 3.0], [4.0, 5.0, 6.0, 7.0], [8.0, 8.0, 9.0, 9.0]])
        labels, scores = torch.tensor([1, 2, 1]), torch.tensor([0.9, 0.6, 0.2])
        return [{"boxes": boxes * image.shape[2], "labels": labels, "scores": scores} for image in images]
