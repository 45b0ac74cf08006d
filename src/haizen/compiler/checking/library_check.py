"""Check a task against the model's own library, from an instance to its answer."""

from collections.abc import Callable
from typing import Any

from haizen.compiler.checking.reference import Reference
from haizen.core.errors import SetupError, one_line
from haizen.host.imports import without_spinning
from haizen.tasks.base import Task
from haizen.tasks.library import Library


def check_library(load: Callable[[], Library], reference: Reference, task: Task[Any]) -> str:
    """Raises a SetupError if the two differ, and otherwise returns a note for the report."""
    try:
        with without_spinning():
            library = load()
    except Exception as error:
        # This is only a second check, since every setting in the model's files has already been honoured or
        # refused.
        return f"The model's library cannot load it, so nothing was compared with it: {one_line(error, 160)}"
    for instance, is_answered in library.cases:
        feeds, context, _ = reference.prepare_exactly(instance, library.parameters)
        try:
            inputs = library.inputs(instance)
            answer = library.answer(instance) if library.answer and is_answered else None
        except Exception as error:
            return f"{library.name} cannot run it, so the comparison was cut short: {one_line(error, 160)}"
        found = library.inputs_differ(reference.graph_feeds(feeds), inputs)
        if not found and answer is not None:
            found = library.answers_differ(
                task.present(reference.answer(feeds), library.parameters, context), answer
            )
        if found:
            what = f"the text {instance[:40]!r}" if isinstance(instance, str) else f"a made-up {library.noun}"
            raise SetupError(f"haizen does not answer as {library.name} does: for {what}, {found}")
    compared = "inputs and answers" if library.answer else "inputs"
    return f"The graph's {compared} match those of {library.name} on {len(library.cases)} {library.noun}s."
