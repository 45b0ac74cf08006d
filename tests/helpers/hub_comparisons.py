"""Compare a served hub model with its own library, on real texts and photos. There is one function a task."""

import functools
import itertools
import json
from typing import NamedTuple

import numpy as np
from PIL import Image
from support import SHARED, library, need

LEAST_COSINE, MOST_DIFFERENCE = 0.9999, 0.001
TOPICS = ["sport", "science", "history", "business"]
ONE_WINDOW, LONGEST_ANSWER = 384, 15  # In tokens. Longer contexts are tested with tiny models.


class Outcome(NamedTuple):
    library: str
    inputs: str
    found: str
    holds: bool


@functools.cache
def paragraphs():
    """Each has a `context` and its questions in `qas`. They come from XQuAD."""
    need((file := SHARED / "data/text/xquad.en.json").is_file(), "the texts in ../shared/data are not here")
    return [each for article in json.loads(file.read_bytes())["data"] for each in article["paragraphs"]]


def some(items, count):
    return items[:: len(items) // count][:count]


def texts(count):
    chosen = some(paragraphs(), count // 2)
    return [each["context"] for each in chosen] + [each["qas"][0]["question"] for each in chosen]


def photos(count):
    need((SHARED / "data/photos").is_dir(), "the photos in ../shared/data are not here")
    return some(sorted((SHARED / "data/photos").glob("*.jpg")), count)


def pipeline(task, name, **options):
    return library("transformers").pipeline(task, name, device="cpu", **options)


def _vectors(by, noun, found, expected):
    found, expected = np.array(found), np.array(expected, float)
    lengths, their_lengths = np.linalg.norm(found, axis=1), np.linalg.norm(expected, axis=1)
    least = ((found * expected).sum(axis=1) / lengths / their_lengths).min()
    holds = least >= LEAST_COSINE and np.allclose(lengths, their_lengths, rtol=0.01)
    return Outcome(by, f"{len(found)} {noun}", f"cosine {np.floor(least * 1e6) / 1e6:.6f} or more", holds)


def _scored(by, noun, what, found, expected):
    """Each answer is a list of pairs, of whatever must be the same and its score."""
    pairs = list(zip(found, expected, strict=True))
    same = [(a, b) for a, b in pairs if [each[0] for each in a] == [each[0] for each in b]]
    worst = max((abs(x[1] - y[1]) for a, b in same for x, y in zip(a, b, strict=True)), default=np.inf)
    shown = f"same {what} for {len(same)}; scores within {np.ceil(worst * 1e6) / 1e6:.6f}"
    return Outcome(by, f"{len(pairs)} {noun}", shown, len(same) == len(pairs) and worst <= MOST_DIFFERENCE)


def _by(key, answers):
    return [[(each[key], each["score"]) for each in answer] for answer in answers]


def embed(server, name, count, max_tokens=None):
    model = library("sentence_transformers").SentenceTransformer(name, device="cpu")
    model.max_seq_length = max_tokens or model.max_seq_length
    given = texts(count)
    found = server.answer(json={"instances": given})["predictions"]
    return _vectors("`SentenceTransformer`", "texts", found, model.encode(given, batch_size=1))


def rerank(server, name, count):
    model, found, expected = library("sentence_transformers").CrossEncoder(name, device="cpu"), [], []
    for start in some(range(len(paragraphs()) - 5), count // 5):
        chosen = paragraphs()[start : start + 5]
        query, documents = chosen[2]["qas"][0]["question"], [each["context"] for each in chosen]
        found.append(server.answer(json={"query": query, "documents": documents}))
        expected.append(
            model.rank(query, documents, batch_size=1, activation_fn=library("torch").nn.Sigmoid())
        )
    return _scored(
        "`CrossEncoder`", "queries of 5 passages", "order", _by("index", found), _by("corpus_id", expected)
    )


def classify_text(server, name, count):
    given = texts(count)
    expected = pipeline("text-classification", name)(given, top_k=None, truncation=True)
    found = server.answer(json={"instances": given})["predictions"]
    return _scored("The pipeline", "texts", "order", _by("label", found), _by("label", expected))


def zero_shot(server, name, count):
    given, classify = texts(2 * (count // 4))[count // 4 - 2 :], pipeline("zero-shot-classification", name)
    found = [server.answer(json={"text": text, "labels": TOPICS}) for text in given]
    expected = [list(zip(each["labels"], each["scores"], strict=True)) for each in classify(given, TOPICS)]
    return _scored("The pipeline", f"texts, {len(TOPICS)} labels", "order", _by("label", found), expected)


def tag_text(server, name, count):
    given, tag = texts(count), pipeline("token-classification", name, aggregation_strategy="simple")
    given = [text for text in given if len(tag.tokenizer(text)["input_ids"]) <= 512]
    found = [
        [((each["label"], each["start"], each["end"], each["text"]), each["score"]) for each in answer]
        for answer in server.answer(json={"instances": given})["predictions"]
    ]
    expected = [
        [
            ((e["entity_group"], e["start"], e["end"], text[e["start"] : e["end"]]), e["score"])
            for e in tag(text)
        ]
        for text in given
    ]
    return _scored(
        "The pipeline", f"texts with {sum(map(len, expected))} entities", "entities", found, expected
    )


def answer(server, name, count):
    transformers, torch, found, expected = library("transformers"), library("torch"), [], []
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForQuestionAnswering.from_pretrained(name)
    for paragraph in some(paragraphs(), count):
        question, context = paragraph["qas"][0]["question"], paragraph["context"]
        tokens = tokenizer(question, context, return_offsets_mapping=True, return_tensors="pt")
        if tokens["input_ids"].shape[1] > ONE_WINDOW:
            continue
        with torch.inference_mode():
            logits = model(input_ids=tokens["input_ids"], attention_mask=tokens["attention_mask"])
        inside = [position for position, part in enumerate(tokens.sequence_ids()) if part == 1]
        # The first token stands for "no answer", so it has a share of each softmax.
        starts, ends = (each[0, [0, *inside]].softmax(0)[1:].tolist() for each in logits.values())
        spans = (
            (i, j)
            for i, j in itertools.combinations_with_replacement(range(len(inside)), 2)
            if j - i < LONGEST_ANSWER
        )
        i, j = max(spans, key=lambda span: starts[span[0]] * ends[span[1]])
        first, last = (
            tokens.word_to_chars(tokens.token_to_word(inside[k]), sequence_index=1) for k in (i, j)
        )
        expected.append([((first.start, last.end, context[first.start : last.end]), starts[i] * ends[j])])
        ours = server.answer(json={"question": question, "context": context})
        found.append([((ours["start"], ours["end"], ours["answer"]), ours["score"])])
    return _scored("A search of transformers' logits", "questions", "span", found, expected)


def fill_mask(server, name, count):
    fill = pipeline("fill-mask", name)
    questions = [each["qas"][0]["question"].split() for each in some(paragraphs(), count)]
    given = [" ".join([*words[:2], fill.tokenizer.mask_token, *words[3:]]) for words in questions]
    found = server.answer(json={"instances": given})["predictions"]
    return _scored("The pipeline", "texts", "top five", _by("label", found), _by("token_str", fill(given)))


def classify_image(server, name, count):
    given, classify = photos(count), pipeline("image-classification", name)
    found = [server.answer(photo.read_bytes()) for photo in given]
    expected = [classify(str(photo)) for photo in given]
    return _scored("The pipeline", "photos", "top five", _by("label", found), _by("label", expected))


def embed_image(server, name, count):
    transformers, given = library("transformers"), photos(count)
    processor, model = (
        transformers.AutoImageProcessor.from_pretrained(name),
        transformers.AutoModel.from_pretrained(name),
    )
    with library("torch").inference_mode():
        inputs = (processor(Image.open(photo).convert("RGB"), return_tensors="pt") for photo in given)
        expected = [model(**each).pooler_output[0].numpy() for each in inputs]
    return _vectors(
        "Its pooled output", "photos", [server.answer(photo.read_bytes()) for photo in given], expected
    )
