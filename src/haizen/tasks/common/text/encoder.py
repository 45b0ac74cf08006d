"""Text to a graph's token inputs."""

import os
from pathlib import Path

import numpy as np
from tokenizers import Encoding, Tokenizer

from haizen.core.errors import BadInput
from haizen.core.predictor import Signature
from haizen.core.tensors import Tensors
from haizen.tasks.common.text.config import TOKEN_INPUTS, TOKENIZER_FILE, TextSettings

# A first guess at how much of a long text fills the model, and the most that is added to it at a time.
_CHARACTERS_A_TOKEN = 6
_LARGEST_STEP = 100_000


class TextEncoder:
    def __init__(self, settings: TextSettings, graph: Signature, folder: Path) -> None:
        os.environ["TOKENIZERS_PARALLELISM"] = "false"  # The lanes already fill the cores.
        self._settings = settings
        self._inputs = graph.inputs
        self._tokenizer = Tokenizer.from_file(str(folder / TOKENIZER_FILE))
        self._tokenizer.no_padding()
        self._tokenizer.enable_truncation(settings.max_tokens)
        fillers = {spec.name: settings.pad_id if spec.name == "input_ids" else 0 for spec in graph.inputs}
        # Without a mask the model would read the padding as text.
        self.padding = fillers if "attention_mask" in fillers else None

    def encode(self, text: str, notices: dict[str, str]) -> Tensors:
        encoding = self._encode_what_is_used(self._settings.prefix + text)
        if not encoding.ids:
            raise BadInput("the text has no tokens")
        if encoding.overflowing:
            notices["truncated"] = f"{self._settings.max_tokens} tokens"
        return {
            spec.name: np.array([getattr(encoding, TOKEN_INPUTS[spec.name])], dtype=spec.dtype)
            for spec in self._inputs
        }

    def _encode_what_is_used(self, text: str) -> Encoding:
        """Tokenizes only as much of a long text as the model reads, since each character costs hundreds of
        bytes.

        Cutting a text can change the tokens before the cut. So the part grows until two cuts that lie
        far apart both overflow and keep the same tokens.
        """
        size, before = max(_CHARACTERS_A_TOKEN * self._settings.max_tokens, 1000), None
        while 2 * size < len(text) or (before is not None and size < len(text)):
            encoding = self._encode(text[:size])
            kept = encoding.ids if encoding.overflowing else []
            if kept and kept == before:
                return encoding
            size, before = size + min(size, _LARGEST_STEP) + 1, kept
        return self._encode(text)

    def _encode(self, text: str) -> Encoding:
        text = text.lower() if self._settings.lowercase else text
        return self._tokenizer.encode_batch([text])[0]  # The batch form releases the GIL.
