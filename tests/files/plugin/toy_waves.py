"""A modality from another package: a file of "WAVE" and then one byte for each level."""

from haizen import BadInput
from haizen.core.modality import Modality
from haizen.serialization.text import decode_base64


class Waves(Modality):
    noun = "waves"
    fields = ("wave",)

    def conversions(self):
        return {"blob": from_blob, "value": from_value}


def from_blob(blob, signature):
    if not blob.startswith(b"WAVE") or len(blob) < 8:
        raise BadInput("a wave starts with WAVE, and has four levels or more")
    return blob


def from_value(value, signature):
    if not isinstance(value, dict) or not isinstance(value.get("b64"), str):
        raise BadInput('expected a wave as {"b64": "..."}')
    return from_blob(decode_base64(value["b64"]), signature)
