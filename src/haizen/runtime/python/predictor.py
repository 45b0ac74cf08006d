"""The predictor that serves a user's function or class."""

import asyncio
import contextlib
import inspect
import itertools
import math
import sys
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from haizen.core.errors import Cancelled, HaizenError, ModelError, SetupError
from haizen.core.predictor import END_OF_STREAM, Call, Chunk, Description, Signature
from haizen.host.tracebacks import print_user_traceback, summary
from haizen.modalities.values import with_images_encoded
from haizen.runtime.python.arguments import ArgumentReader, Arguments
from haizen.runtime.python.detaching import detach
from haizen.runtime.python.discover import LOADERS, Entry, find_entry
from haizen.runtime.python.event_loop import EventLoop
from haizen.runtime.python.hints import Schema, schema_of
from haizen.runtime.python.importing import blaming, import_file
from haizen.runtime.python.reader import Reader

# Coroutines share one thread, so they may overlap without being thread-safe.
_ASYNC_CONCURRENCY = 32


class FunctionPredictor:
    def __init__(self, file: str, attribute: str, name: str) -> None:
        path = Path(file)
        self._loop = EventLoop()
        with blaming(path.name):
            self._entry = entry = find_entry(self._import(path), attribute)
            reference, components = f"#/components/schemas/{name}.{{name}}", Schema()
            self._readers = {
                p.name: self._reader_for(p.name, p.annotation, reference, components)
                for p in entry.parameters
            }
            self.function = self._load(entry)
        self._required = [each.name for each in entry.parameters if each.default is each.empty]
        self._arguments = Arguments(self._readers, self._required, entry.label)
        options, gives = entry.options, "stream" if entry.streams else "value"
        parameters = tuple(reader.parameter for reader in self._readers.values())
        self.description = Description(
            (Signature(entry.label, "arguments", gives, parameters=parameters),),
            max_batch=options.batch_size or 1,
            build="python",
            batch_delay=options.batch_delay,
            lanes=options.concurrency
            or (_ASYNC_CONCURRENCY if entry.is_async and not options.batch_size else 1),
            retry="always" if options.retry else "never",
            schemas=self._schemas(reference, components),
        )

    def _import(self, path: Path) -> ModuleType:
        sys.path.insert(0, str(path.parent))
        return import_file(path)

    def _reader_for(self, name: str, hint: Any, reference: str, components: Schema) -> ArgumentReader:
        return Reader(name, hint, reference, components)

    def _load(self, entry: Entry) -> Callable[..., Any]:
        if entry.method is None:
            return entry.target  # type: ignore[no-any-return]
        instance = entry.target() if inspect.isclass(entry.target) else entry.target
        for loader in LOADERS:
            if loader != entry.method and callable(getattr(type(instance), loader, None)):
                made = self._loop.settle(getattr(instance, loader)())
                # The loader may be a factory that returns a new instance.
                instance = made if isinstance(made, type(instance)) else instance
        return getattr(instance, entry.method)  # type: ignore[no-any-return]

    def _schemas(self, reference: str, components: Schema) -> Schema:
        parameters = {name: dict(reader.schema) for name, reader in self._readers.items()}
        for each in self._entry.parameters:
            kind = type(each.default)
            if kind in (str, int, bool) or (kind is float and math.isfinite(each.default)):
                parameters[each.name]["default"] = each.default
        answer: Schema = {}
        with contextlib.suppress(Exception):  # An answer need not be of a type that a request could hold.
            answer = schema_of(self._entry.answer, reference, components)
        return {
            "parameters": parameters,
            "required": self._required,
            "answer": answer,
            "components": components,
            "documentation": self._entry.documentation,
        }

    def predict(self, calls: Sequence[Call], alone: bool) -> list[list[Any] | Exception]:
        if not self._entry.options.batch_size:
            (call,) = calls
            own: list[Any] = []
            for arguments in self._arguments.one_by_one(call):
                own.append(self._answer(call, arguments))
                if len(own) < len(call.instances):
                    own[-1] = self._compact(own[-1])
                    detach(own, -1, None)
            return [own]
        results: list[list[Any] | Exception] = [[] for _ in calls]
        work, size = self._inputs(calls, results), self.description.max_batch
        left = sum(len(call.instances) for call in calls)
        while group := list(itertools.islice(work, size)):
            numbers, inputs = zip(*group, strict=True)
            given = [self._answer_batch([calls[each] for each in numbers], list(inputs), len(calls) == 1)]
            if left := left - len(group):
                detach(given, 0, None)
            for number, answer in zip(numbers, given[0], strict=True):
                if isinstance(answers := results[number], list):
                    answers.append(self._compact(answer) if left else answer)
            del group, inputs, given  # Otherwise two batches of photos would be in memory at once.
        return results

    def _inputs(
        self, calls: Sequence[Call], results: list[list[Any] | Exception]
    ) -> Iterator[tuple[int, Any]]:
        """Yields each input with its call's position.

        If an input cannot be read, the rest of its call is skipped and the error goes into `results`.
        """
        for number, call in enumerate(calls):
            try:
                for arguments in self._arguments.one_by_one(call):
                    yield number, next(iter(arguments.values()))
            except HaizenError as error:
                results[number] = error

    def _compact(self, answer: Any) -> Any:
        """Encodes the images in an answer, to save memory while later instances run."""
        return with_images_encoded(answer)

    def _answer(self, call: Call, arguments: dict[str, Any]) -> Any:
        if not call.is_wanted():
            raise Cancelled("the client left")
        positional = [
            arguments.pop(each.name, each.default)
            for each in self._entry.parameters
            if each.kind is each.POSITIONAL_ONLY
        ]
        with _as_the_models_failure():
            answer = self._loop.settle(self.function(*positional, **arguments), call.is_wanted)
            if not isinstance(answer, Iterator | AsyncIterator):
                return answer
            chunks: list[Any] = []
            take = (lambda value: call.send(Chunk(value))) if call.may_stream else chunks.append
            if isinstance(answer, Iterator):
                _drain(answer, take, call.is_wanted)
            else:
                self._loop.settle(_drain_async(answer, take), call.is_wanted)
            return END_OF_STREAM if call.may_stream else chunks

    def _answer_batch(self, calls: list[Call], inputs: list[Any], is_last_try: bool) -> Any:
        def is_wanted() -> bool:
            return any(call.is_wanted() for call in calls)

        if not is_wanted():
            raise Cancelled("the client left")
        with _as_the_models_failure(is_last_try):
            answers = self._loop.settle(self.function(inputs), is_wanted)
        is_a_list = isinstance(answers, list | tuple) or getattr(answers, "ndim", 0) > 0
        if not is_a_list or len(answers) != len(inputs):
            given = f"{len(answers)} answers" if is_a_list else f"a {type(answers).__name__}"
            raise ModelError(
                f"{self._entry.label} must return an answer for each of {len(inputs)} inputs; got {given}"
            )
        return answers


def _drain(chunks: Iterator[Any], take: Callable[[Any], None], is_wanted: Callable[[], bool]) -> None:
    try:
        for chunk in chunks:
            take(chunk)
            if not is_wanted():
                raise Cancelled("the client left")
    finally:
        if inspect.isgenerator(chunks):
            chunks.close()


async def _drain_async(chunks: AsyncIterator[Any], take: Callable[[Any], None]) -> None:
    try:
        async for chunk in chunks:
            await asyncio.to_thread(take, chunk)
    finally:
        if inspect.isasyncgen(chunks):
            await chunks.aclose()


@contextlib.contextmanager
def _as_the_models_failure(is_last_try: bool = True) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        if isinstance(error, HaizenError) and not isinstance(error, SetupError):
            raise
        if is_last_try:
            print_user_traceback(error)
        else:
            print(f"a batch failed, and is tried again in halves: {summary(error)}", file=sys.stderr)
        raise ModelError(f"the model failed: {summary(error)}") from None
