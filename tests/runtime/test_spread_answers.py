"""A bundle answers alike whether or not its batch spreads over other lanes."""

import json
import threading

import numpy as np
from models import WORDS, save_graph, tiny_text_classifier
from pictures import picture, saved

from haizen.compiler import prepare
from haizen.core.model_spec import CompileOrder, ModelSpec
from haizen.core.predictor import PREDICTORS, Call
from haizen.runtime import spreading


def predictor_of(source, **settings):
    """Each instance or row is a run of its own, so that there are pieces whichever layout has won."""
    launch = prepare.prepare(CompileOrder("m", ModelSpec(source=str(source), **settings)))
    for candidate in launch.arguments["plan"]["candidates"]:
        candidate["layout"] = {"lanes": 2, "max_batch": 1}
    return PREDICTORS[launch.predictor](**launch.arguments)


def outcomes(predictor, signature, requests, is_spread):
    """When the batch spreads, its own lane ends a piece only after the helper has begun one."""
    has_helped = threading.Event()

    def is_wanted():
        if threading.current_thread() is helper:
            has_helped.set()
        return not crew.has_asked or has_helped.wait(30)

    crew = spreading.Crew(2, lambda: helper.start())
    helper = threading.Thread(target=crew.help, args=(1, lambda: False), daemon=True)
    calls = [Call(signature, instances, {}, is_wanted) for instances in requests]
    crew.batch, crew.is_long = 1, is_spread
    spreading.lead(crew)
    try:
        results = predictor.predict(calls, alone=False)
    finally:
        crew.batch = None
        crew.wake()
    assert has_helped.is_set() == is_spread
    return [
        (str(each) if isinstance(each, Exception) else repr(each), call.notices, call.tokens)
        for each, call in zip(results, calls, strict=True)
    ]


def assert_alike(predictor, requests, signature=0):
    signature = predictor.description.signatures[signature]
    found = outcomes(predictor, signature, requests, True)
    assert found == outcomes(predictor, signature, requests, False)
    return found


def test_photos_keep_their_order_and_a_bad_one_fails_only_its_request(tmp_path):
    save_graph(tmp_path / "m.onnx", "(float[N, 3, 8, 8] x) => (float[N, 192] y) { y = Flatten(x) }")
    predictor = predictor_of(tmp_path / "m.onnx", task="embed-image", preprocess="0-1")
    photos = [saved(picture(20 + n, 16), "PNG") for n in range(6)]
    found = assert_alike(predictor, [photos, [*photos[:3], b"no photo"], photos[:1]])
    assert [each.startswith("instance 3: ") for each, _, _ in found] == [False, True, False]


def test_texts_and_the_pairs_of_one_instance_keep_their_order(tmp_path):
    folder = tiny_text_classifier(tmp_path / "m")
    save_graph(
        folder / "model.onnx",
        """(int64[N, L] input_ids, int64[N, L] attention_mask) => (float[N, 1] logits) {
            vectors = Gather(table, input_ids)
            mask = Cast<to = 1>(attention_mask)
            logits = Einsum<equation = "nl,nlc->nc">(mask, vectors)
        }""",
        table=np.arange(len(WORDS), dtype=np.float32)[:, None] / 64,
    )
    config = json.loads((folder / "config.json").read_text()) | {"id2label": {"0": "LABEL_0"}}
    (folder / "config.json").write_text(json.dumps(config))
    predictor = predictor_of(folder, task="rerank")
    texts = ["the film was good " * count for count in (3, 1, 20, 7, 5)]
    assert_alike(predictor, [[{"query": "bad", "documents": texts}]])
    pairs = [{"text": "bad", "text_pair": text} for text in texts]
    assert_alike(predictor, [pairs, pairs[::-1]], signature=1)
