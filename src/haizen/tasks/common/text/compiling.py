"""What the compiler needs of any task on text."""

from collections.abc import Sequence
from typing import Any, TypeVar

from haizen.core.predictor import Signature
from haizen.core.tensors import Shapes, TensorSpec
from haizen.tasks.common.text.config import TOKEN_INPUTS
from haizen.tasks.compiling import TaskCompiler
from haizen.tasks.config import TaskConfig
from haizen.tasks.config_files import UnknownTask

SENTENCES = (
    "The train was late again, and nobody could tell us why.",
    "What a lovely surprise that turned out to be for all of us!",
    "Please send the invoice for order 4417 by Friday noon.",
    "I would not recommend this hotel to my worst enemy.",
    "Yes",
    "Les enfants jouent près de la rivière; 東京は今日も雨です。",
)
Config = TypeVar("Config", bound=TaskConfig)


class TextCompiler(TaskCompiler[Config]):
    family = "text"
    index_inputs = ("input_ids",)  # A tokenizer may know more tokens than its model does.

    def check_fits(self, config: Config, graph: Signature) -> None:
        any_length = all(spec.accepts((1, 5)) and spec.accepts((1, 6)) for spec in graph.inputs)
        names = {spec.name for spec in graph.inputs}
        if not any_length or "input_ids" not in names or names - TOKEN_INPUTS.keys():
            raise UnknownTask(f"it takes {', '.join(map(str, graph.inputs))}, not tokens of any length")

    def bucket(self, shapes: Shapes, graph: Signature, task_inputs: Sequence[TensorSpec]) -> Shapes:
        names = [spec.name for spec in graph.inputs]
        if shapes.keys() <= set(names) and len(set(shapes.values())) == 1:
            shapes = dict.fromkeys(names, next(iter(shapes.values())))  # Token inputs all have one shape.
        return super().bucket(shapes, graph, task_inputs)

    def examples(self, config: Config, buckets: Sequence[Shapes]) -> Sequence[Any]:
        lengths = sorted({shape[1] for shapes in buckets for shape in shapes.values()})
        return [*SENTENCES, " ".join(SENTENCES * 3), *("the " * max(length - 3, 1) for length in lengths)]
