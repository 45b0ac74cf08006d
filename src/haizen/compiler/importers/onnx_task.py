"""The task of an ONNX graph in a folder, from the config files beside it."""

import contextlib
from dataclasses import replace
from typing import Any

from haizen.artifacts.files import ModelFiles
from haizen.compiler.importers.base import Imported, without_a_task
from haizen.compiler.importers.purposes import family_of_a_graph
from haizen.core.errors import SetupError
from haizen.tasks.base import compiler_of
from haizen.tasks.common.text.library import load_tokenizer
from haizen.tasks.common.text.text_config import wants_lowercase
from haizen.tasks.common.text.tokenizer_config import add_lowercasing, read_tokenizer, tokenizer_class
from haizen.tasks.compiling import Loaded
from haizen.tasks.config_files import UnknownTask, is_installed
from haizen.tasks.recognition import recognise


def with_its_task(imported: Imported, files: ModelFiles) -> Imported:
    try:
        task = recognise(files, family_of_a_graph(files), imported.graph.graph)
        compiler = compiler_of(task)
        loaded, tokenizer = _tokenizer_of(files) if compiler.family == "text" else (None, None)
    except UnknownTask as reason:
        return without_a_task(imported, reason)
    library = compiler.library(task, files, Loaded(tokenizer=loaded))
    return replace(imported, task=task, tokenizer=tokenizer, library=library)


def _tokenizer_of(files: ModelFiles) -> tuple[Any, str]:
    """Returns transformers' tokenizer if that can load it, and the text of the bundle's tokenizer.json."""
    if tokenizer_class(files) and is_installed("transformers"):
        # A class that transformers does not know is read as it would be without transformers.
        with contextlib.suppress(SetupError):
            return load_tokenizer(files)
    tokenizer = read_tokenizer(files)
    if wants_lowercase(files):
        add_lowercasing(tokenizer)
    return None, tokenizer.to_str()
