"""Recognise and compile a sentence embedding."""

import functools
from collections.abc import Callable

import onnx

from haizen.artifacts.files import ModelFiles
from haizen.tasks.common.text.compiling import TextCompiler
from haizen.tasks.common.text.config import TextSettings
from haizen.tasks.common.text.library import LOCAL_ONLY, text_library
from haizen.tasks.common.text.text_config import refuse_a_cross_encoder, text_settings
from haizen.tasks.compiling import Loaded
from haizen.tasks.config_files import UnknownTask, is_installed
from haizen.tasks.embed.config import EmbedConfig
from haizen.tasks.embed.recognition import embedding_config, token_width
from haizen.tasks.library import Library


class EmbedCompiler(TextCompiler[EmbedConfig]):
    exports_the_head = False

    def recognise(self, files: ModelFiles, graph: onnx.GraphProto | None) -> EmbedConfig | None:
        if "modules.json" not in files.names:
            return None
        refuse_a_cross_encoder(files)
        config = embedding_config(files, text_settings(files))
        if graph is not None:
            _check_token_vectors(graph.output[0], token_width(files))
        return config

    def library(self, config: EmbedConfig, files: ModelFiles, loaded: Loaded) -> Callable[[], Library] | None:
        return None if loaded.tokenizer is None else functools.partial(_library, config.text, files, loaded)


def _library(text: TextSettings, files: ModelFiles, loaded: Loaded) -> Library:
    if loaded.model is None or not is_installed("sentence_transformers"):
        return text_library(text, loaded.tokenizer)
    import sentence_transformers

    encoder = sentence_transformers.SentenceTransformer(str(files.root), device="cpu", **LOCAL_ONLY).float()
    return text_library(
        text, loaded.tokenizer, "sentence-transformers", lambda given: encoder.encode([given])[0]
    )


def _check_token_vectors(output: onnx.ValueInfoProto, width: int | None) -> None:
    """Raises UnknownTask unless the output holds token embeddings.

    An export with a head, such as a masked language model's, also gives a row for each token, and would be
    pooled by mistake.
    """
    declared = [axis.dim_value for axis in output.type.tensor_type.shape.dim][-1:]
    if output.name == "logits" or (width and declared not in ([], [0], [width])):
        raise UnknownTask(
            f"its first output, {output.name!r}, is not the tokens' vectors that its pooling takes"
        )
