"""The playground in Chromium, for tasks whose input has fields or whose answer is drawn on the input."""

import json

import numpy as np
import pytest
from browser import chromium
from models import save_graph
from PIL import Image
from support import serve, succeed
from tiny_hub_models import tiny_text_model, without_pytorch

MARKUP = "<img src=x onerror=alert(1)>"
# The emoji is two units of a JavaScript string, so a mark after it shows whether offsets are read rightly.
TEXT = f"🙄 Anna lives in Paris {MARKUP} and works in Berlin"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("playground")
    heads = {
        "ranker": ("SequenceClassification", ["LABEL_0"]),
        "nli": ("SequenceClassification", ["contradiction", "neutral", "entailment"]),
        "mood": ("SequenceClassification", ["glad", "sad"]),
        "tagger": ("TokenClassification", ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]),
        "reader": ("QuestionAnswering", []),
    }
    models = {
        name: tiny_text_model(folder / name, "bert", head, labels=labels, max_tokens=128)
        for name, (head, labels) in heads.items()
    }
    config = json.loads((file := models["ranker"] / "config.json").read_text())
    file.write_text(
        json.dumps(config | {"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"})
    )
    graph = "(float[N, 3, 32, 32] x) => (float[N, 3, 32, 32] y) { y = Mul(x, ten) }"
    (labels := folder / "colours.txt").write_text("red\nlime\nblue\n")
    flags = "--task", "segment", "--preprocess", "0-1", "--labels", labels
    models["parts"] = folder / "parts.haizen"
    succeed(
        "compile", save_graph(folder / "parts.onnx", graph, ten=np.float32(10)), *flags, "-o", models["parts"]
    )
    with serve(*(f"{name}={path}" for name, path in models.items()), env=without_pytorch(folder)) as running:
        yield running


@pytest.fixture(scope="module")
def page():
    with chromium() as browser:
        browser.emulate()
        yield browser
        assert browser.errors() == []


def run(page, server, name, way=None, **fields):
    """Returns the JSON that the page shows beside its drawing."""
    page.open(server, f"endpoints/{name}/playground")
    if way:
        page.click(way)
    if "top_k" in fields and not page.find('[name="top_k"]').is_displayed():
        page.click("Parameters")
    page.fill(**{key: value for key, value in fields.items() if key == "top_k"})
    # The driver cannot type an emoji.
    for key in fields.keys() - {"top_k"}:
        page.run("arguments[0].value = arguments[1]", page.find(f'[name="{key}"]'), fields[key])
    page.click("Run")
    return json.loads(page.find(".answer details .output").get_attribute("textContent"))


def test_documents_are_listed_best_first(page, server):
    documents = ["the cat", MARKUP, "a good film"]
    shown = run(page, server, "ranker", query="a dog", documents="\n".join(documents) + "\n\n", top_k=2)
    assert shown == server.answer(
        json={"query": "a dog", "documents": documents}, path="/predict/ranker?top_k=2"
    )
    assert [row["Document"] for row in page.rows()] == [documents[each["index"]] for each in shown]


def test_labels_of_ones_own_and_a_pair(page, server):
    shown = run(page, server, "nli", text="a good film", labels=f"cat\n{MARKUP}")
    assert shown == server.answer(
        json={"text": "a good film", "labels": ["cat", MARKUP]}, path="/predict/nli"
    )
    assert page.texts(".bars .name") == [each["label"] for each in shown]
    pair = {"text": "a good film", "text_pair": "the dog"}
    assert run(page, server, "mood", "Pair", **pair) == server.answer(json=pair, path="/predict/mood")


def test_entities_and_answers_are_marked_in_the_text(page, server):
    entities = run(page, server, "tagger", body=TEXT)
    assert len(entities) > 1
    assert (page.texts(".marked"), page.texts("mark")) == ([TEXT], [each["text"] for each in entities])
    span = run(page, server, "reader", question="who lives in paris", context=TEXT)
    assert (page.texts(".marked"), page.texts("mark")) == ([TEXT], [span["answer"]])


def test_masks_lie_on_their_classes(page, server, tmp_path):
    photo = Image.new("RGB", (96, 64), "red")
    photo.paste("blue", (0, 0, 24, 64))
    photo.save(tmp_path / "flag.png")
    page.open(server, "endpoints/parts/playground")
    page.fill(file=tmp_path / "flag.png")
    page.until(lambda: page.texts(".bars .name") == ["red", "blue"])
    is_clear_at = """
        const isClear = (canvas) => (x) => !canvas.getContext("2d").getImageData(x, 30, 1, 1).data[3];
        return [...document.querySelectorAll("canvas.mask")].map((canvas) =>
            [canvas.dataset.label, [5, 90].map(isClear(canvas))])
    """
    assert dict(page.run(is_clear_at)) == {"red": [False, True], "blue": [True, False]}
