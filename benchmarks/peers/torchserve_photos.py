"""A custom TorchServe handler: its own Pillow decoding, and timm's ResNet-50 as an eager module."""

import io
from pathlib import Path

import timm
import torch
from PIL import Image
from ts.torch_handler.base_handler import BaseHandler


class Photos(BaseHandler):
    def initialize(self, context):
        weights = Path(context.system_properties["model_dir"], "resnet50.pth")
        self.model = timm.create_model("resnet50").eval()
        self.model.load_state_dict(torch.load(weights))
        self.transform = timm.data.create_transform(**timm.data.resolve_data_config(model=self.model))
        self.initialized = True

    def preprocess(self, data):
        photos = (Image.open(io.BytesIO(row["body"])).convert("RGB") for row in data)
        return torch.stack([self.transform(photo) for photo in photos])

    def inference(self, data):
        with torch.inference_mode():
            return self.model(data).softmax(dim=1)

    def postprocess(self, data):
        best = data.topk(5)
        return [
            dict(zip(*row, strict=True))
            for row in zip(best.indices.tolist(), best.values.tolist(), strict=True)
        ]
