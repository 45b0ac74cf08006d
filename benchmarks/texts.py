"""Requests made of a file in SQuAD's format."""

import json
import random
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Texts:
    questions: list[str]
    paragraphs: list[str]


def _texts_of(articles: list[dict]) -> Texts:
    paragraphs = [each for article in articles for each in article["paragraphs"]]
    questions = sorted({" ".join(qa["question"].split()) for each in paragraphs for qa in each["qas"]})
    random.Random(0).shuffle(questions)
    return Texts(questions, [" ".join(each["context"].split()) for each in paragraphs])


def read(file: Path) -> tuple[Texts, Texts, Texts]:
    """Returns all the texts, those for samples, and unseen ones. The last two share no article or text."""
    articles = json.loads(file.read_text())["data"]
    samples, others = _texts_of(articles[::2]), _texts_of(articles[1::2])
    seen = {*samples.questions, *samples.paragraphs}
    unseen = ([text for text in kind if text not in seen] for kind in (others.questions, others.paragraphs))
    return _texts_of(articles), samples, Texts(*unseen)


def dealt(texts: list[str], size: int) -> list[list[str]]:
    """Deals texts into requests of `size` that are about equally long, so that any turn is equally hard."""
    chance, count = random.Random(0), len(texts) // size
    by_length = sorted(texts[: size * count], key=len)
    hands = [by_length[turn * count : (turn + 1) * count][:: -1 if turn % 2 else 1] for turn in range(size)]
    return [chance.sample(each, size) for each in zip(*hands, strict=True)]
