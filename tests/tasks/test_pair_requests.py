"""Reranking, zero-shot labels and pairs of texts, by every way of asking."""

import json
from types import SimpleNamespace

import jsonschema
import numpy as np
import pytest
import tritonclient.http
from every_protocol import PROTOCOLS, Case
from support import message_of, serve, succeed
from tiny_hub_models import WORDS, tiny_text_model, without_pytorch

import haizen
from haizen.core.errors import Cancelled
from haizen.runtime.engines.batching import Batcher
from haizen.serialization.progress import IS_WANTED

PAIR = {"text": "who lives in paris", "text_pair": "anna lives in paris"}
RANKING = {"query": PAIR["text"], "documents": ["a cat", PAIR["text_pair"], "the film was bad " * 9, ""]}
LABELLED = {"text": "the film was good", "labels": ["film", "a city", "dog"]}
MODELS = {
    "reranker": {"labels": ["LABEL_0"], "sbert_ce_default_activation_function": "torch.nn.Identity"},
    "unmarked": {"labels": ["LABEL_0"]},
    "nli": {"labels": ["contradiction", "neutral", "entailment"]},
}
# The model, the name of the tensor that holds the instance, and the instance.
ASKED = {
    "documents": ("reranker", "input", RANKING),
    "labels": ("nli", "text", LABELLED),
    "text for an NLI model": ("nli", "text", PAIR["text"]),
    "pair": ("nli", "text", PAIR),
    "pair for a classifier": ("unmarked", "text", PAIR),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The two models of one label have the same weights."""
    folder = tmp_path_factory.mktemp("pairs")
    for name, settings in MODELS.items():
        tiny_text_model(folder / name, "bert", "SequenceClassification", **settings)
    return folder


@pytest.fixture(scope="module")
def env(folder):
    return without_pytorch(folder)


@pytest.fixture(scope="module")
def server(folder, env):
    with serve(*(folder / name for name in MODELS), env=env, grpc=True) as running:
        yield running


def ask(server, model, instance, **parameters):
    return server.answer(json=instance, path=f"/predict/{model}", params=parameters)


def scores(ranked):
    return pytest.approx([each["score"] for each in ranked], abs=1e-5)


@pytest.mark.parametrize("asked", ASKED)
@pytest.mark.parametrize("protocol", [each for each in PROTOCOLS if each != "tensorflow serving grpc"])
def test_it_answers_on_every_protocol(server, protocol, asked):
    model, name, instance = ASKED[asked]
    case = Case(name, [instance if isinstance(instance, str) else json.dumps(instance)] * 2, "score", None)
    found = np.asarray(PROTOCOLS[protocol](SimpleNamespace(server=server), model, case)).tolist()
    assert found == [scores(ask(server, model, instance))] * 2


@pytest.mark.parametrize(
    "route",
    [
        "/predict/{}",
        "/v1/models/{}:predict",
        "/predictions/{}",
        "/v1/projects/p/locations/l/endpoints/{}:predict",
    ],
)
def test_the_fields_of_a_request_choose_among_a_models_signatures(server, route):
    def answer(model, instance):
        return server.answer(json={"instances": [instance]}, path=route.format(model))["predictions"][0]

    ranked = ask(server, "reranker", RANKING)
    assert [each["score"] for each in answer("unmarked", RANKING)] == scores(ranked)
    of_the_pair = scores([each for each in ranked if each["index"] == 1])
    for model in ("reranker", "unmarked"):
        assert [each["score"] for each in answer(model, PAIR)] == of_the_pair
    assert [each["score"] for each in answer("unmarked", PAIR["text"])] != of_the_pair


def test_a_pair_may_come_as_two_columns(server):
    expected = scores(ask(server, "nli", PAIR))
    columns = {name: [text] for name, text in PAIR.items()}
    (outputs,) = server.answer(json={"inputs": columns}, path="/v1/models/nli:predict")["outputs"]
    table = "text_pair,text\n{text_pair},{text}\n".format(**PAIR)
    (row,) = server.answer(table, "/predict/nli", headers={"content-type": "text/csv"})["predictions"]
    for found in (outputs, row, ask(server, "nli", PAIR, signature="classify")):
        assert [each["score"] for each in found] == expected
    given = [
        tritonclient.http.InferInput(name, [1], "BYTES").set_data_from_numpy(np.array(column, object))
        for name, column in columns.items()
    ]
    with tritonclient.http.InferenceServerClient(f"127.0.0.1:{server.port}") as client:
        assert client.infer("nli", given).as_numpy("score").tolist() == [expected]


def test_a_text_that_spells_a_pair_stays_a_text_under_its_key(server):
    spelt = json.dumps({"text": "a", "text_pair": "a"})
    assert (
        ask(server, "nli", {"text": spelt})
        != ask(server, "nli", spelt)
        == ask(server, "nli", json.loads(spelt))
    )


def test_documents_do_not_change_each_others_scores(server):
    random = np.random.default_rng(0)
    documents = [" ".join(random.choice(WORDS, size)) for size in random.integers(1, 70, 1024)]
    response = server.post(json={"query": "who", "documents": documents}, path="/predict/reranker")
    assert response.headers["x-haizen-truncated"] == "64 tokens"
    ranked = response.json()
    assert sorted(each["index"] for each in ranked) == list(range(1024))
    assert 1 > ranked[0]["score"] > ranked[500]["score"] > ranked[-1]["score"] > 0
    for each in ranked[::100]:
        (alone,) = ask(server, "reranker", {"query": "who", "documents": [documents[each["index"]]]})
        assert [alone["score"]] == scores([each])
    assert ask(server, "reranker", RANKING, top_k=2) == ask(server, "reranker", RANKING)[:2]


@pytest.mark.parametrize(
    ("model", "instance"),
    [("reranker", RANKING), ("nli", LABELLED), ("nli", PAIR), ("nli", {"text": "a cat"})],
)
def test_a_parameter_may_stand_beside_the_fields_of_one_instance(server, model, instance):
    assert ask(server, model, instance | {"top_k": 2}) == ask(server, model, instance)[:2]


@pytest.mark.parametrize(
    ("model", "request_", "status", "cause"),
    [
        ("reranker", {"json": RANKING | {"top_k": 2}, "params": {"top_k": 1}}, 400, "given twice"),
        ("reranker", {"json": [RANKING, RANKING | {"top_k": 2}]}, 400, '"parameters": {"top_k": ...}'),
        ("reranker", {"json": ["a query", "a passage"]}, 400, "expected a JSON object with query, documents"),
        ("reranker", {"json": "a", "params": {"signature": "classify"}}, 400, "scores no lone text"),
        ("reranker", {"json": {"query": "a", "document": ["b"]}}, 400, "did you mean 'documents'"),
        ("reranker", {"json": {"query": "a", "documents": "b"}}, 400, "must be a list"),
        (
            "reranker",
            {"json": {"query": "a", "documents": ["b", None]}},
            400,
            "documents[1] must be a string",
        ),
        ("reranker", {"json": {"query": " ", "documents": ["b"]}}, 400, "query is empty"),
        ("reranker", {"json": {"query": "a", "documents": ["b"] * 1025}}, 413, "limit is 1,024"),
        (
            "reranker",
            {"json": {"query": "a " * 70, "documents": ["b"]}, "params": {"truncate": 0}},
            400,
            "64 tokens",
        ),
        ("nli", {"json": LABELLED | {"labels": []}}, 400, "at least one"),
        ("nli", {"json": LABELLED | {"labels": ["a " * 70]}}, 400, "alone fills"),
        ("nli", {"json": LABELLED | {"text_pair": "a"}}, 400, "has the field 'text_pair'"),
        ("nli", {"json": LABELLED, "params": {"hypothesis_template": "{0.real}"}}, 400, "must hold {} once"),
        ("nli", {"json": {"text": "a", "candidate_labels": ["b"]}}, 400, '"labels"'),
        ("nli", {"json": {"inputs": "a", "parameters": {"candidate_labels": ["b"]}}}, 400, "no parameter"),
        ("nli", {"json": "a", "params": {"text_pair": "b"}}, 400, "no parameter"),
        ("nli", {"files": {name: (None, text) for name, text in PAIR.items()}}, 400, "as JSON"),
        ("nli", {"data": PAIR}, 400, "text_pair"),
        ("nli", {"json": [["a", "b"]]}, 400, "expected a string"),
    ],
)
def test_bad_input(server, model, request_, status, cause):
    assert cause in message_of(server.post(path=f"/predict/{model}", **request_), status)


@pytest.mark.parametrize("asked", ASKED)
def test_openapi_describes_it(server, asked):
    model, _, instance = ASKED[asked]
    operation = server.get("/openapi.json").json()["paths"][f"/predict/{model}"]["post"]
    assert "truncate" in [each["name"] for each in operation["parameters"]]
    for value, described in (
        ({"instances": [instance]}, operation["requestBody"]),
        (ask(server, model, instance), operation["responses"]["200"]),
    ):
        jsonschema.validate(value, described["content"]["application/json"]["schema"])


def test_a_loaded_model_takes_the_same_instances(server, folder, env, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", env["PYTHONPATH"])
    for model, instances in (("unmarked", ["good", PAIR, RANKING]), ("nli", ["good", PAIR, LABELLED])):
        loaded = haizen.load(folder / model)
        for each in instances:
            assert [entry["score"] for entry in loaded(each)] == scores(ask(server, model, each))


@pytest.mark.parametrize(
    ("name", "text", "instances"),
    [
        ("in.jsonl", f'{json.dumps(PAIR)}\n{json.dumps(LABELLED)}\n"good"\n', [PAIR, LABELLED, "good"]),
        ("in.csv", "id,text,text_pair\n7,{text},{text_pair}\n".format(**PAIR), [PAIR]),
    ],
    ids=["jsonl", "csv"],
)
def test_it_runs_as_a_batch_job(server, folder, env, tmp_path, name, text, instances):
    (tmp_path / name).write_text(text)
    succeed("batch", folder / "nli", tmp_path / name, "-o", output := tmp_path / "out.jsonl", env=env)
    found = [json.loads(line)["prediction"] for line in output.read_text().splitlines()]
    assert [[each["score"] for each in ranked] for ranked in found] == [
        scores(ask(server, "nli", each)) for each in instances
    ]


def test_pipeline_steps_take_the_same_instances(server, folder, env):
    (pipeline := folder / "pipeline.yaml").write_text("""
        inputs: {query: text, documents: list, second: text}
        steps:
          ranked: {source: reranker, inputs: {query: query, documents: documents}}
          paired: {source: nli, inputs: {text: query, text_pair: second}}
          labelled: {source: nli, inputs: query, parameters: {labels: [film, dog]}}
          plain: {source: nli, inputs: query}
        outputs:
          ranked: ranked.*.score
          paired: paired.*.score
          labelled: labelled.*.score
          plain: plain.*.score
    """)
    with serve(pipeline, env=env) as piped:
        found = piped.answer(json=RANKING | {"second": PAIR["text_pair"]})
    assert found == {
        "ranked": scores(ask(server, "reranker", RANKING)),
        "paired": scores(ask(server, "nli", PAIR)),
        "labelled": scores(ask(server, "nli", {"text": PAIR["text"], "labels": ["film", "dog"]})),
        "plain": scores(ask(server, "nli", PAIR["text"])),
    }


def test_samples_of_a_reranker_judge_its_builds_and_give_it_a_drift_profile(folder, env, tmp_path):
    lines = (json.dumps({"query": word, "documents": WORDS[:6]}) for word in WORDS[:25])
    (samples := tmp_path / "samples.jsonl").write_text("\n".join(lines))
    report = succeed("compile", folder / "reranker", "--samples", samples, cwd=tmp_path, env=env).stdout
    for said in ("(rerank)", "100.0% of 25 unseen", "the same best 3 documents", "statistics of 25 samples"):
        assert said in report


def rows_of_lengths(lengths):
    mask = (np.arange(max(lengths)) < np.array(lengths)[:, None]).astype(np.int64)
    return {"input_ids": mask * np.arange(1, len(lengths) + 1)[:, None], "attention_mask": mask}


def counting_batcher(shapes, max_batch):
    def run(feeds, alone):
        shapes.append(feeds["input_ids"].shape)
        return {"sums": feeds["input_ids"].sum(axis=1, keepdims=True), "tokens": feeds["input_ids"]}

    padding = {"input_ids": 0, "attention_mask": 0}
    return Batcher(SimpleNamespace(buckets=[], run=run), max_batch, padding, splits=True)


@pytest.mark.parametrize(
    ("max_batch", "runs"),
    [
        (1, [(1, 3), (1, 4), (1, 5), (1, 100), (1, 500)]),
        (2, [(2, 4), (1, 5), (1, 100), (1, 500)]),
        (32, [(3, 5), (1, 100), (1, 500)]),
    ],
)
def test_rows_of_different_lengths_run_with_their_like_and_keep_their_order(max_batch, runs):
    feeds, batcher = rows_of_lengths([5, 500, 3, 100, 4]), counting_batcher(shapes := [], max_batch)
    assert list(batcher.groups([feeds, feeds])) == [[0], [1]]
    (outputs,) = batcher.run([feeds], alone=True)
    assert shapes == runs
    assert outputs["sums"].ravel().tolist() == [5, 1000, 9, 400, 20]
    assert np.array_equal(outputs["tokens"], feeds["input_ids"])


def test_the_rows_that_remain_are_not_run_for_a_client_that_left():
    batcher = counting_batcher(shapes := [], 2)
    token = IS_WANTED.set(lambda: len(shapes) < 3)
    with pytest.raises(Cancelled):
        batcher.run([rows_of_lengths(range(1, 100))], alone=True)
    IS_WANTED.reset(token)
    assert len(shapes) == 3


def test_rows_of_one_instance_count_as_joined_for_the_batching_check():
    """No two such instances fit in one batch, which once made the check fail."""
    assert counting_batcher([], 8).joins_rows([rows_of_lengths([3] * 5)] * 2)
    assert not counting_batcher([], 8).joins_rows([rows_of_lengths([3, 100])] * 2)
