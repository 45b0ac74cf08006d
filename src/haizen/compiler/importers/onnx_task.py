"""The task of an ONNX graph in a folder, from the config files beside it."""

import contextlib
import functools
from dataclasses import replace

import onnx

from haizen.artifacts.files import ModelFiles
from haizen.compiler.importers.base import Imported, UnknownTask, is_installed, without_a_task
from haizen.compiler.importers.image_config import describes_images, image_task
from haizen.compiler.importers.libraries import image_library, load_tokenizer, text_library
from haizen.compiler.importers.text_config import text_task, token_width, wants_lowercase
from haizen.compiler.importers.tokenizer_config import add_lowercasing, read_tokenizer, tokenizer_class
from haizen.core.errors import SetupError
from haizen.tasks.config import TOKENIZER_FILE, EmbedConfig


def with_its_task(imported: Imported, files: ModelFiles) -> Imported:
    try:
        if describes_images(files):
            return replace(imported, task=image_task(files), library=image_library(files))
        if TOKENIZER_FILE in files.names:
            return _with_text_task(imported, files)
    except UnknownTask as reason:
        return without_a_task(imported, reason)
    return imported


def _with_text_task(imported: Imported, files: ModelFiles) -> Imported:
    task = text_task(files)
    if isinstance(task, EmbedConfig):
        _check_token_vectors(imported.graph.graph.output[0], token_width(files))
    if tokenizer_class(files) and is_installed("transformers"):
        # A class that transformers does not know is read as it would be without transformers.
        with contextlib.suppress(SetupError):
            loaded, text = load_tokenizer(files)
            library = functools.partial(text_library, files, task, loaded, None)
            return replace(imported, task=task, tokenizer=text, library=library)
    tokenizer = read_tokenizer(files)
    if wants_lowercase(files):
        add_lowercasing(tokenizer)
    return replace(imported, task=task, tokenizer=tokenizer.to_str())


def _check_token_vectors(output: onnx.ValueInfoProto, width: int | None) -> None:
    """An export with a head, such as a masked language model's, also gives a row for each token."""
    declared = [axis.dim_value for axis in output.type.tensor_type.shape.dim][-1:]
    if output.name == "logits" or (width and declared not in ([], [0], [width])):
        raise UnknownTask(
            f"its first output, {output.name!r}, is not the tokens' vectors that its pooling takes"
        )
