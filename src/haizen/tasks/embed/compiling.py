"""Recognise and compile a sentence embedding."""

import functools
from collections.abc import Callable
from typing import get_args

import onnx
from msgspec.structs import replace

from haizen.artifacts.files import ModelFiles
from haizen.core.model_spec import ModelSpec
from haizen.core.settings import Pooling
from haizen.host.imports import import_lightly
from haizen.tasks.common.graph_outputs import keep_only
from haizen.tasks.common.text.compiling import TextCompiler
from haizen.tasks.common.text.config import TextSettings
from haizen.tasks.common.text.library import LOCAL_ONLY, text_library
from haizen.tasks.common.text.text_config import refuse_a_cross_encoder, text_settings
from haizen.tasks.compiling import Loaded, SavedGraph
from haizen.tasks.config_files import UnknownTask, is_installed, read_config
from haizen.tasks.embed.config import EmbedConfig
from haizen.tasks.embed.recognition import embedding_config
from haizen.tasks.library import Library


class EmbedCompiler(TextCompiler[EmbedConfig]):
    exports_the_head = False

    def recognise(self, files: ModelFiles, graph: onnx.GraphProto | None) -> EmbedConfig | None:
        if "modules.json" not in files.names:
            return None
        refuse_a_cross_encoder(files)
        config = embedding_config(files, text_settings(files))
        if graph is not None:
            _check_token_vectors(graph.output[0], config.token_width)
        return config

    def recognise_as_named(self, files: ModelFiles, graph: onnx.GraphProto | None) -> EmbedConfig | None:
        if config := self.recognise(files, graph):
            return _with_the_flags(config, files.spec)
        if not files.spec.pooling:
            raise UnknownTask(
                "no modules.json says how its tokens' vectors become one. Its model card should: give "
                f"--pooling {'|'.join(get_args(Pooling))}, and --normalize if its vectors have a length of 1"
            )
        model = read_config(files, "config.json")
        width = model.get("hidden_size") or model.get("dim")
        if graph is not None:
            _check_token_vectors(graph.output[0], width)
        return EmbedConfig(
            text_settings(files), (files.spec.pooling,), bool(files.spec.normalize), token_width=width
        )

    def library(self, config: EmbedConfig, files: ModelFiles, loaded: Loaded) -> Callable[[], Library] | None:
        return None if loaded.tokenizer is None else functools.partial(_library, config.text, files, loaded)

    def fitted(
        self, known: EmbedConfig | None, graph: SavedGraph, spec: ModelSpec
    ) -> tuple[EmbedConfig, list[str]]:
        config, notes = super().fitted(known, graph, spec)
        return _with_the_flags(config, spec), notes

    def fold_preprocessing(self, config: EmbedConfig, graph: SavedGraph) -> bool:
        # A prompt that is left out of the pooling moves the token that `cls` reads.
        is_first_token = config.pooling == ("cls",) and config.pools_the_prompt
        return keep_only(graph.model.graph, graph.signature.outputs[0].name, is_first_token)


def _with_the_flags(config: EmbedConfig, spec: ModelSpec) -> EmbedConfig:
    if spec.pooling and config.pooling != (spec.pooling,):
        raise UnknownTask(
            f"its own pooling is {' and '.join(config.pooling)}, and --pooling is {spec.pooling}"
        )
    if spec.normalize is None:
        return config
    return replace(config, normalize=spec.normalize, normalizes_again=spec.normalize)


def _library(text: TextSettings, files: ModelFiles, loaded: Loaded) -> Library:
    is_as_its_modules_say = "modules.json" in files.names and files.spec.normalize is None
    if loaded.model is None or not is_as_its_modules_say or not is_installed("sentence_transformers"):
        return text_library(text, loaded.tokenizer)
    import_lightly("sentence_transformers")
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
    declared = [axis.dim_value for axis in output.type.tensor_type.shape.dim]
    is_shaped_otherwise = declared and (len(declared) != 3 or (width and declared[-1] not in (0, width)))
    if output.name.endswith("logits") or is_shaped_otherwise:
        raise UnknownTask(
            f"its first output, {output.name!r}, is not the tokens' vectors that its pooling takes"
        )
