"""How a text becomes tokens."""

from msgspec import Struct

TOKENIZER_FILE = "tokenizer.json"
# Each graph input that we can fill, and the part of an encoding that fills it.
TOKEN_INPUTS = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}


class TextSettings(Struct, frozen=True):
    max_tokens: int
    pad_id: int = 0
    prefix: str = ""
    lowercase: bool = False
    # If false, the model's library gives it no token types, so the second text of a pair has type 0 too.
    has_token_types: bool = True
