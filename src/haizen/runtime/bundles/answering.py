"""Take the instances of a batch through a build: prepare them, run them and present their answers."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import Any

from haizen.core import notices
from haizen.core.errors import BadInput, Cancelled, HaizenError, ModelError, one_line
from haizen.core.predictor import Call
from haizen.core.settings import MB
from haizen.core.stages import spent
from haizen.core.tensors import Tensors
from haizen.runtime.bundles.checked import CheckedBuild
from haizen.runtime.bundles.companions import CompanionBuild
from haizen.runtime.bundles.loading import LoadedBuild
from haizen.serialization.progress import IS_WANTED

AnyBuild = CheckedBuild | CompanionBuild | LoadedBuild
# How engines word a failure that the input caused, such as an index out of range or sizes that clash.
_INPUT_FAULT = re.compile(r"INVALID_ARGUMENT|shape|dimension|broadcast|out of (data )?bounds", re.IGNORECASE)
_BEYOND_A_TABLE = re.compile(r"Gather.*out of (data )?bounds")
# Instances are prepared until their feeds reach this size and are then run, so that a large request is never
# in memory all at once.
_PREPARED_AT_ONCE = 8 * MB


@dataclass(slots=True)
class Work:
    """One instance of one call."""

    call: Call
    number: int  # The call's position in the batch.
    position: int  # The instance's position in the call.
    feeds: Tensors
    context: Any  # The task's `prepare` returns this, and its `present` receives it.
    numbers: Tensors | None = None  # The model's output, set once the instance has run.


def prepared_chunks(
    build: AnyBuild, calls: Sequence[Call], results: list[list[Any] | Exception]
) -> Iterator[list[Work]]:
    """Prepares the instances of the calls to this build, and yields them in chunks of bounded size.

    If an instance cannot be prepared, its call's entry in `results` becomes the error.
    """
    work: list[Work] = []
    size = 0
    for number, call in enumerate(calls):
        if call.signature is not build.task.signature:
            continue
        noted: list[dict[str, str]] = []
        call.tokens = 0  # A call whose batch failed is prepared again.
        for position in range(len(call.instances)):
            if size >= _PREPARED_AT_ONCE:
                yield work
                work.clear()  # The caller still holds the list, so clearing it is what frees the arrays.
                size = 0
            noted.append({})
            if not (each := prepared(build, call, number, position, noted[-1], results)):
                break
            work.append(each)
            size += sum([array.nbytes for array in each.feeds.values()])
        if any(noted):
            call.notices |= notices.joined(noted)
    if work:
        yield work


def prepared(
    build: AnyBuild,
    call: Call,
    number: int,
    position: int,
    noted: dict[str, str],
    results: list[list[Any] | Exception],
) -> Work | None:
    """Prepares one instance. Returns None if its call has failed, whether now or before."""
    if not call.is_wanted():
        results[number] = Cancelled("the client left")
    if isinstance(results[number], Exception):
        return None
    started = perf_counter()
    # An instance of many rows may take long to prepare, so its task can report progress.
    token = IS_WANTED.set(call.is_wanted) if build.task.has_several_rows else None
    try:
        feeds, context, tokens = build.task.prepare(call.instances[position], call.parameters, noted)
    except HaizenError as error:
        results[number] = error.at_instance(position, len(call.instances))
        return None
    finally:
        if token:
            IS_WANTED.reset(token)
        spent("decode", started, perf_counter())
    call.tokens += tokens
    return Work(call, number, position, feeds, context)


def answer_group(
    build: AnyBuild,
    group: list[Work],
    alone: bool,
    results: list[list[Any] | Exception],
    fallback: LoadedBuild | None = None,
) -> None:
    """Runs the group, and puts each answer into `results`.

    A group that fails is halved until the instance at fault is alone, so that it costs no other its answer.
    """
    for work in group:
        if not work.call.is_wanted():
            results[work.number] = Cancelled("the client left")
    group = [work for work in group if isinstance(results[work.number], list)]
    if not group:
        return
    started = perf_counter()
    try:
        numbers = _numbers_of(build, group, alone)
    except Exception as error:
        if len(group) > 1:
            answer_group(build, group[: len(group) // 2], alone, results, fallback)
            answer_group(build, group[len(group) // 2 :], alone, results, fallback)
        elif fallback and fallback is not build:
            answer_group(fallback, group, alone, results)
        else:
            results[group[0].number] = _explained(error, group[0])
        return
    spent("engine", started, ran := perf_counter())
    for work, each in zip(group, numbers, strict=True):
        answers, work.numbers = results[work.number], each
        try:
            if isinstance(answers, list):
                answers[work.position] = build.task.present(each, work.call.parameters, work.context)
        except HaizenError as error:
            results[work.number] = error
    spent("encode", ran, perf_counter())


def _numbers_of(build: AnyBuild, group: list[Work], alone: bool) -> list[Tensors]:
    """An instance that takes several runs is alone in its group, and reports progress between them."""
    feeds = [work.feeds for work in group]
    if not build.task.has_several_rows or len(group) > 1:
        return build.run(feeds, alone)
    token = IS_WANTED.set(group[0].call.is_wanted)
    try:
        return build.run(feeds, alone)
    finally:
        IS_WANTED.reset(token)


def _explained(error: Exception, work: Work) -> Exception:
    """An engine's failure in the user's terms, where its cause is known."""
    if isinstance(error, HaizenError):
        return error
    if work.call.signature.takes == "tensors" and _INPUT_FAULT.search(str(error)):
        return BadInput(f"the model refused this input: {one_line(error)}")
    if "input_ids" in work.feeds and _BEYOND_A_TABLE.search(str(error)):
        cause = "the tokenizer gave a token or a position for which the model has no embedding"
        return ModelError(f"{cause}: {one_line(error)}").at_instance(work.position, len(work.call.instances))
    return error
