"""Continue a text with DistilGPT-2, a word at a time. It needs the torch extra.

haizen serve examples/stream_text.py
curl -N -d "Once upon a time" "localhost:8080/predict?max_tokens=40"
"""

from collections.abc import Iterator

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import haizen

MODEL = "distilbert/distilgpt2"


class Writer:
    def load(self) -> None:
        self.tokenizer = AutoTokenizer.from_pretrained(MODEL)
        self.model = AutoModelForCausalLM.from_pretrained(MODEL).eval()

    def predict(self, prompt: str, max_tokens: int = 40, temperature: float = 0.0) -> Iterator[str]:
        """With a temperature of 0, it always takes the likeliest token."""
        tokens = self.tokenizer(prompt, return_tensors="pt").input_ids
        room = self.model.config.n_positions - tokens.shape[1]
        if not 1 <= max_tokens <= room:
            raise haizen.BadInput(
                f"max_tokens must be 1 or more, and this prompt leaves room for {max(room, 0)}"
            )
        cache, unsent = None, []
        for _ in range(max_tokens):
            with torch.inference_mode():
                step = self.model(tokens, past_key_values=cache, use_cache=True)
            scores, cache = step.logits[0, -1], step.past_key_values
            token = (scores / temperature).softmax(0).multinomial(1) if temperature > 0 else scores.argmax()
            if token == self.tokenizer.eos_token_id:
                break
            tokens = token.view(1, 1)
            unsent.append(int(token))
            text = self.tokenizer.decode(unsent)
            if not text.endswith("\ufffd"):  # Otherwise a character goes on into the next token.
                yield text
                unsent = []
