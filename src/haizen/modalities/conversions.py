"""From what a codec read to what a predictor takes, by the signature's modality."""

import functools
from collections.abc import Mapping
from typing import Any

from haizen.core.errors import BadInput
from haizen.core.modality import Conversion, Form, modality_named
from haizen.core.predictor import Signature
from haizen.serialization.bounds import check_count
from haizen.serialization.instances import each_instance


@functools.cache
def _conversions(modality: str) -> Mapping[Form, Conversion]:
    found = modality_named(modality).conversions()
    return {"python": found["value"], **found}


def convert(item: Any, form: Form, signature: Signature) -> Any:
    conversion = _conversions(signature.takes).get(form)
    if conversion is None:
        raise BadInput(f"the {signature.name!r} signature takes {signature.takes}, not {form}")
    return conversion(item, signature)


def check_instance_count(count: int, signature: Signature) -> None:
    check_count(count, modality_named(signature.takes).most_instances)


def convert_each(items: list[Any], form: Form, signature: Signature) -> list[Any]:
    check_instance_count(len(items), signature)
    return each_instance(items, lambda item: convert(item, form, signature))
