"""From each form of input to a graph's tensors."""

from collections.abc import Mapping
from typing import Any

from haizen.core.bare_graph import about_raw_input
from haizen.core.errors import BadInput, UnsupportedMedia
from haizen.core.modality import Conversion, Form
from haizen.core.predictor import Signature
from haizen.core.tensors import Tensors
from haizen.modalities.foreign_types import is_instance_of, without_torch
from haizen.modalities.tensor.arrays import to_tensors
from haizen.modalities.tensor.numpy_files import NPY_MAGIC, ZIP_MAGIC, read_numpy
from haizen.serialization.json_bodies import parse_body
from haizen.serialization.text import ascii_start, preview


def _tensors_from_blob(blob: bytes, signature: Signature) -> Tensors:
    if blob.startswith((NPY_MAGIC, ZIP_MAGIC)):
        return to_tensors(read_numpy(blob), signature)
    if ascii_start(blob)[:1] in (b"{", b"["):
        return to_tensors(parse_body(blob, lambda keys: True), signature)
    refusal = UnsupportedMedia(
        f"this model takes tensors, as JSON, .npy or .npz: {', '.join(map(str, signature.inputs))}; "
        f"the body starts with {preview(blob)}"
    )
    raise about_raw_input(refusal)


def _tensors_from_python(given: Any, signature: Signature) -> Tensors:
    if isinstance(given, Mapping):
        return to_tensors({name: without_torch(each) for name, each in given.items()}, signature)
    try:
        return to_tensors(without_torch(given), signature)
    except BadInput as error:
        about_raw_input(error, is_instance_of(given, "PIL.Image", "Image"))
        raise


TENSOR_CONVERSIONS: dict[Form, Conversion] = {
    "blob": _tensors_from_blob,
    "value": to_tensors,
    "arrays": to_tensors,
    "python": _tensors_from_python,
}
