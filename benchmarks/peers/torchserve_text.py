"""A custom TorchServe handler for a transformers classifier, on texts of any length."""

import torch
import transformers
from ts.torch_handler.base_handler import BaseHandler


class Sentiment(BaseHandler):
    def initialize(self, context):
        folder = context.system_properties["model_dir"]
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        self.model = transformers.AutoModelForSequenceClassification.from_pretrained(folder).eval()
        self.initialized = True

    def preprocess(self, data):
        texts = [row["body"] if isinstance(row["body"], str) else row["body"].decode() for row in data]
        return self.tokenizer(texts, padding=True, truncation=True, return_tensors="pt")

    def inference(self, data):
        with torch.inference_mode():
            return self.model(**data).logits.softmax(dim=-1)

    def postprocess(self, data):
        return [dict(zip(self.model.config.id2label.values(), row, strict=True)) for row in data.tolist()]
