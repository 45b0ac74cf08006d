"""How a handler runs the session that BaseHandler makes of an .onnx file."""

import torch
from ts.handler_utils.timer import timed
from ts.torch_handler.image_classifier import ImageClassifier


class OnnxHandler(ImageClassifier):
    topk = 3

    @timed
    def inference(self, pixels):
        return torch.from_numpy(self.model.run(None, {"pixels": pixels.numpy()})[0])
