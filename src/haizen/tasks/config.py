"""A task's settings, as a bundle stores them."""

from typing import ClassVar, Self

from msgspec import Struct


class TaskConfig(Struct, frozen=True):
    """A subclass's `tag` is the task's name. A new field needs a default that keeps old bundles right."""

    has_a_fast_decoder: ClassVar[bool] = False  # A fast decoder's output differs a little from the library's.

    @property
    def task_name(self) -> str:
        return str(self.__struct_config__.tag)

    def with_exact_decoding(self) -> Self:
        return self

    @property
    def class_names(self) -> tuple[str, ...] | None:
        """The names that --labels may replace. It is empty if their count is unknown, and None for a task
        that has no such names.
        """
        return None

    def with_class_names(self, names: tuple[str, ...]) -> Self:
        raise NotImplementedError

    @property
    def own_files(self) -> tuple[str, ...]:
        """The files that the task reads from its bundle, other than a tokenizer."""
        return ()

    @property
    def input_shape(self) -> tuple[int, ...] | None:
        """The shape in which one instance reaches the model's own graph, if that is always the same."""
        return None

    @property
    def needs_the_references_answers(self) -> bool:
        """Whether `TaskCompiler.with_answers` must still be applied, as to an older release's config."""
        return False
