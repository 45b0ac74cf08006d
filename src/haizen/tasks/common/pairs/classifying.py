"""A text, or a pair of texts, in and the model's own classes out."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from haizen.core.errors import BadInput
from haizen.core.predictor import Signature
from haizen.core.task_schema import STRING, object_of
from haizen.tasks.common.classes.classifier import Classifier
from haizen.tasks.common.classes.config import CLASSIFIED, Classes
from haizen.tasks.common.text.encoder import TextEncoder
from haizen.tasks.common.text.instances import check_fields, text_in
from haizen.tasks.common.text.truncation import TRUNCATION_PARAMETERS
from haizen.tasks.prepared import Prepared

_SCHEMA = replace(
    CLASSIFIED,
    parameters=(*CLASSIFIED.parameters, *TRUNCATION_PARAMETERS),
    instance=object_of(text=STRING, text_pair=STRING),
)


class TextClassifier(Classifier):
    signature = Signature("classify", "text", "classes", schema=_SCHEMA)
    has_several_rows = False

    def __init__(self, classes: Classes, graph: Signature, encoder: TextEncoder) -> None:
        super().__init__(classes, graph)
        self._encoder = encoder

    def prepare(self, instance: Any, parameters: Mapping[str, Any], notices: dict[str, str]) -> Prepared:
        if "text_pair" in parameters:
            raise BadInput('text_pair is no parameter; send the JSON {"text": "...", "text_pair": "..."}')
        if isinstance(instance, str):
            feeds = self._encoder.encode(instance, parameters, notices)
        else:
            check_fields(instance, "text", "text_pair")
            pair = text_in(instance["text"], "text"), text_in(instance["text_pair"], "text_pair")
            feeds = self._encoder.encode_pairs([pair], parameters, notices)
        return Prepared(feeds, tokens=feeds["input_ids"].size)
