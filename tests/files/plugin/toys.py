"""Two tasks from another package, on a graph that scores rows of four numbers.

In each, one instance becomes several rows, and `present` needs more than their numbers.
"""

import msgspec
import numpy as np

from haizen import BadInput
from haizen.core import strict
from haizen.core.predictor import Signature
from haizen.core.task_schema import (
    COUNT_OUTPUT,
    INTEGER,
    NUMBER,
    STRING,
    RequestParameter,
    TaskSchema,
    array_of,
    object_of,
    strings,
)
from haizen.core.tensors import TensorSpec
from haizen.tasks.base import Prepared, Task
from haizen.tasks.common.parameters import top_k
from haizen.tasks.compiling import TaskCompiler
from haizen.tasks.config import TaskConfig
from haizen.tasks.config_files import read_config


class Scorer(Task):
    has_several_rows = True
    agreement = "the same best row"

    def read(self, feeds, outputs):
        return {"scores": outputs["y"][:, 0]}

    def agrees(self, numbers, reference):
        return numbers["scores"].argmax() == reference["scores"].argmax()


class RankConfig(TaskConfig, frozen=True, tag="rank-words"):
    letters: str


class Query(msgspec.Struct, forbid_unknown_fields=True):
    query: str
    words: list[str]


class RankCompiler(TaskCompiler):
    def recognise(self, files, graph):
        letters = read_config(files, "toy_config.json").get("letters")
        return RankConfig(letters) if letters else None

    def examples(self, config, buckets):
        return [{"query": letter, "words": [config.letters, letter * 3]} for letter in config.letters]


class RankWords(Scorer):
    """Each row counts the letters that the query and one word share."""

    config_type, compiler = RankConfig, RankCompiler
    signature = Signature(
        "rank",
        "object",
        "words",
        schema=TaskSchema(
            array_of(object_of(word=STRING, score=NUMBER)),
            (strings("word", 2), TensorSpec("score", "float32", (None, None)), COUNT_OUTPUT),
            (RequestParameter("top_k", "How many words to return", INTEGER),),
            instance=object_of(query=STRING, words=array_of(STRING)),
        ),
    )

    def prepare(self, instance, parameters, notices):
        asked = strict.convert(instance, Query)
        if not asked.words:
            raise BadInput("there is no word to rank")
        rows = [[asked.query.count(c) * word.count(c) for c in self.config.letters] for word in asked.words]
        return Prepared({"x": np.float32(rows)}, asked.words)

    def present(self, numbers, parameters, words):
        ranked = sorted(zip(numbers["scores"].tolist(), words, strict=True), reverse=True)
        return [{"word": word, "score": score} for score, word in ranked[: top_k(parameters, len(words))]]


class PeakConfig(TaskConfig, frozen=True, tag="find-peak"):
    step: int = 2


class PeakCompiler(TaskCompiler):
    def fitted(self, known, graph, spec):
        return known or PeakConfig(), ["Windows start at every second level."]

    def examples(self, config, buckets):
        return [b"WAVE" + bytes(range(first, first + 6)) for first in range(4)]


class FindPeak(Scorer):
    """Each row is a window of four levels."""

    config_type, compiler = PeakConfig, PeakCompiler
    signature = Signature(
        "peak",
        "wave",
        "peak",
        schema=TaskSchema(
            object_of(start=INTEGER, score=NUMBER),
            (TensorSpec("start", "int64", (None,)), TensorSpec("score", "float32", (None,))),
            (RequestParameter("origin", "The number of the first level", INTEGER),),
        ),
    )

    def prepare(self, instance, parameters, notices):
        levels = list(instance[4:])
        starts = range(0, len(levels) - 3, self.config.step)
        return Prepared({"x": np.float32([levels[start : start + 4] for start in starts])}, starts)

    def present(self, numbers, parameters, starts):
        best = int(numbers["scores"].argmax())
        return {
            "start": starts[best] + int(parameters.get("origin", 0)),
            "score": float(numbers["scores"][best]),
        }
