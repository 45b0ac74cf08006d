"""What the compiler needs of any task that scores each token of a text."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

import onnx
from msgspec.structs import replace

from haizen.artifacts.files import ModelFiles
from haizen.core.model_spec import ModelSpec
from haizen.core.predictor import Signature
from haizen.core.tensors import Tensors
from haizen.tasks.common.text.compiling import TextCompiler
from haizen.tasks.common.text.text_config import has_the_head
from haizen.tasks.common.text.token_scores import TokenHeadConfig
from haizen.tasks.common.text.windows import usual_overlap
from haizen.tasks.common.value_ranges import range_of
from haizen.tasks.compiling import Loaded, SavedGraph
from haizen.tasks.config_files import UnknownTask, read_config
from haizen.tasks.library import Library

Config = TypeVar("Config", bound=TokenHeadConfig)
# These models run on words alone, but were trained to be given each word's place on a page or in a table.
_READ_A_LAYOUT = ("layoutlm", "layoutxlm", "lilt", "bros", "markuplm", "tapas")


class TokenHeadCompiler(TextCompiler[Config]):
    head: ClassVar[str]  # How the name of the model's class ends, in transformers.

    def config_of(self, files: ModelFiles) -> Config:
        """Returns the config of a model that has the head."""
        raise NotImplementedError

    def outputs(self, config: Config, graph: Signature) -> dict[str, tuple[int, ...]]:
        """Returns the name of each output that the task reads, and its shape for one token."""
        raise NotImplementedError

    def library_of(self, config: Config, loaded: Loaded) -> Library:
        """`loaded` has a tokenizer, but may have no model."""
        raise NotImplementedError

    def recognise(self, files: ModelFiles, graph: onnx.GraphProto | None) -> Config | None:
        # A sentence embedding often keeps the config.json of the model that it was trained from.
        if "modules.json" in files.names or not has_the_head(files, self.head):
            return None
        return self.recognise_as_named(files, graph)

    def recognise_as_named(self, files: ModelFiles, graph: onnx.GraphProto | None) -> Config:
        if not has_the_head(files, self.head):
            raise UnknownTask(f"its config.json names no architecture that ends in {self.head}")
        config: dict[str, Any] = read_config(files, "config.json")
        if str(config.get("model_type")).startswith(_READ_A_LAYOUT):
            raise UnknownTask("it needs each word's place on a page or in a table, as well as the text")
        return self.config_of(files)

    def library(self, config: Config, files: ModelFiles, loaded: Loaded) -> Callable[[], Library] | None:
        return None if loaded.tokenizer is None else functools.partial(self.library_of, config, loaded)

    def check_fits(self, config: Config, graph: Signature) -> None:
        super().check_fits(config, graph)
        if "attention_mask" not in {spec.name for spec in graph.inputs}:
            raise UnknownTask("it takes no attention_mask, so it would read padding as text")
        specs = {spec.name: spec for spec in graph.outputs}
        for name, shape in self.outputs(config, graph).items():
            # An export without its head also has a row for each token.
            if name not in specs or name == "last_hidden_state" or not specs[name].accepts((1, 5, *shape)):
                listed = ", ".join(map(str, graph.outputs))
                raise UnknownTask(f"it gives {listed}, and not the scores of a model {self.head}")

    def fitted(self, known: Config | None, graph: SavedGraph, spec: ModelSpec) -> tuple[Config, list[str]]:
        config, notes = super().fitted(known, graph, spec)
        ranges = [range_of(graph.model, name) for name in self.outputs(config, graph.signature)]
        if all(low >= 0 and high <= 1 for low, high in ranges):
            note = "The graph ends in an activation of its own, which is taken for its softmax."
            return replace(config, gives_probabilities=True), [*notes, note]
        return config, notes


def library_windows(tokenizer: Any, config: TokenHeadConfig, size: int, room: int, *texts: str) -> Tensors:
    """Returns transformers' windows over the last text, each with `room` of its tokens and `size` in all."""
    feeds: Tensors = dict(
        tokenizer(
            *texts,
            truncation="only_second" if texts[1:] else "only_first",
            max_length=size,
            stride=usual_overlap(room),
            return_overflowing_tokens=True,
            return_attention_mask=True,
            padding=True,
            padding_side="right",
            return_tensors="np",
        )
    )
    # The model does not read the padding, and its config may name another id for it than its tokenizer.
    feeds["input_ids"][feeds["attention_mask"] == 0] = config.text.pad_id
    return feeds
