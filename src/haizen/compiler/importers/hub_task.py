"""What a hub model's task asks of its graph, whether that is exported or built from the weights."""

from collections.abc import Sequence

from haizen.artifacts.files import ModelFiles
from haizen.core.tensors import Shapes
from haizen.tasks.config import TaskConfig
from haizen.tasks.config_files import UnknownTask
from haizen.tasks.recognition import recognise
from haizen.tasks.tensors.config import TensorsConfig

# A name that ends in ".model" is SentencePiece's.
_VOCABULARIES = ("tokenizer.json", "vocab.txt", "vocab.json", ".model")


def task_of(files: ModelFiles, takes_images: bool) -> tuple[TaskConfig, UnknownTask | None]:
    """Returns the model's task, or that of bare tensors with the reason."""
    try:
        if not takes_images and not any(name.endswith(_VOCABULARIES) for name in files.names):
            # transformers would make up a tokenizer that knows no words, and every text would read the same.
            recognise(files, None)  # This refuses a task on text that --task names.
            raise UnknownTask("it has no tokenizer; save that into its folder with `save_pretrained`")
        return recognise(files, "image" if takes_images else "text"), None
    except UnknownTask as reason:
        return TensorsConfig(), reason


def picture_size(task: TaskConfig, shapes: Sequence[Shapes], own: tuple[int, int]) -> tuple[int, int]:
    """Returns the height and width of the graph's input: the task's, those of --input-shapes, or its own."""
    shape = task.input_shape or (next(iter(shapes[0].values())) if shapes else own)
    return (shape[-2], shape[-1]) if len(shape) >= 2 else own
