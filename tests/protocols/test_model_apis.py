"""The real clients of OpenAI, Cohere and Hugging Face, against one server that has a model of every task.

The tasks' own tests compare them with their libraries, so these compare each API with /predict.
"""

import asyncio
import base64
import io
import json
import shutil
import subprocess

import cohere
import numpy as np
import openai
import pytest
import tiktoken
from api_models import COLUMNS, every_task
from detectors import spotted
from huggingface_hub import InferenceClient
from huggingface_hub.errors import HfHubHTTPError
from langchain_openai import OpenAIEmbeddings
from managed import managed, model
from pictures import saved
from PIL import Image
from request_bodies import MODELS
from support import FILES, need, wait_until
from table_models import NUMBERS
from tiny_hub_models import tiny_tokenizer

import haizen
from haizen.app.build import build_server
from haizen.core.errors import NotReady
from haizen.core.messages import AGREES, error_result
from haizen.core.settings import Limits
from haizen.protocols.model_apis.common import EMBED, RERANK
from haizen.protocols.model_apis.front.asking import Api
from haizen.protocols.model_apis.worker.embedding import embedding_call, vectors_of
from haizen.runtime.python.predictor import FunctionPredictor
from haizen.runtime.worker.output_summary import summary_of
from haizen.server.scheduler.config import ServerConfig

KEY = "a-key-for-the-model-apis-0123456789"
TEXTS = ["the cat is good", "anna lives in paris, 東京", "no"]
LONG = "the cat " * 100 + "anna lives in paris"
QUERY = "where is anna"
PHOTO = saved(spotted((320, 240), ("red", (40, 80, 80, 120)), ("blue", (280, 0, 320, 40))), "PNG")
# Each route has a good body, and the API whose errors it gives.
ROUTES = {
    "/v1/embeddings": ({"input": "a"}, "openai"),
    "/v1/embed": ({"texts": ["a"]}, "cohere"),
    "/v2/embed": ({"texts": ["a"]}, "cohere"),
    "/v1/rerank": ({"query": "a", "documents": ["a"]}, "cohere"),
    "/v2/rerank": ({"query": "a", "documents": ["a"]}, "cohere"),
    "/rerank": ({"query": "a", "texts": ["a"]}, "tei"),
    "/embed": ({"inputs": "a"}, "tei"),
    "/hf/{}": ({"inputs": "a"}, "tei"),
    "/hf/{}/embed": ({"inputs": "a"}, "tei"),
    "/hf/{}/rerank": ({"query": "a", "texts": ["a"]}, "tei"),
}


def message_in(reply, api):
    """Returns an error's message, after checking that the error has its API's own form."""
    body = reply.json()
    if api == "openai":
        assert body["error"].keys() == {"message", "type", "param", "code"}
        return body["error"]["message"]
    if api == "cohere":
        assert body["message"] == body["detail"]
        return body["message"]
    assert body["error_type"] in ("Validation", "Empty", "Overloaded", "Unhealthy", "Backend")
    assert isinstance(body["error"], str)
    return body["error"]


def on_every_route(server, name, more=None, **options):
    """Yields each route's status and message, for a request to this model that must fail."""
    for path, (body, api) in ROUTES.items():
        reply = server.post(path=path.format(name), json=body | {"model": name} | (more or {}), **options)
        assert reply.status_code >= 400, path
        yield reply.status_code, message_in(reply, api)


def bearer(key):
    return {"authorization": f"Bearer {key}"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("apis")
    endpoints, late = every_task(folder, gate := folder / "gate")
    (folder / "haizen.yaml").write_text(json.dumps({"endpoints": endpoints}))
    flags = "--max-body-mb", 2, "--capture", folder / "captured", "--capture-percent", 100
    env = {"HAIZEN_API_KEY": KEY}
    with managed(
        folder / "home",
        f"late={late}",
        "--config",
        folder / "haizen.yaml",
        *flags,
        env=env,
        until="/health/live",
    ) as running:
        running.client.headers.update(bearer(KEY))
        running.api = haizen.Client(running.url, key=KEY)
        running.api.create_key("first")  # Predictions need a key once one has been created.
        running.captured = folder / "captured"
        # Only now is a model unready, so these replies are kept for a test to judge.
        running.while_unready = list(on_every_route(running, "late"))
        running.health_while_unready = [running.get(path) for path in ("/health", "/hf/late/health")]
        running.unnamed_while_unready = running.post(path="/embed", json={"inputs": "a"})
        gate.touch()
        wait_until(lambda: running.status_of("/health/ready") == 200, seconds=800, lasts=True)
        yield running


def native(server, name, instances, **parameters):
    body = {"instances": instances, "parameters": parameters}
    return server.answer(path=f"/predict/{name}", json=body)["predictions"]


def for_a_photo(server, name, **parameters):
    return native(server, name, [{"b64": base64.b64encode(PHOTO).decode()}], **parameters)[0]


def assert_close(actual, expected):
    np.testing.assert_allclose(np.array(actual, float), np.array(expected, float), atol=1e-4, strict=True)


def unit(vectors):
    return np.array(vectors) / np.linalg.norm(vectors, axis=1, keepdims=True)


def assert_ranked(actual, expected, key="label"):
    """`actual` has pairs of a label or an index, and a score."""
    assert [first for first, _ in actual] == [each[key] for each in expected]
    assert_close([score for _, score in actual], [each["score"] for each in expected])


def labelled(found):
    return [(each["label"], each["score"]) for each in found]


def ranking(server, documents=TEXTS, **parameters):
    return native(server, "ranker", [{"query": QUERY, "documents": documents}], **parameters)[0]


def openai_client(server, key=KEY, **options):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=key, **options)


def hub_client(server, name, key=KEY):
    return InferenceClient(f"{server.url}/hf/{name}", token=key)


def test_openai_embeddings(server):
    create, expected = openai_client(server).embeddings.create, native(server, "vectors", TEXTS)
    reply = create(model="vectors", input=TEXTS, user="someone", extra_query={"api-version": "1"})
    # The client asks for base64 by itself.
    assert_close([each.embedding for each in reply.data], expected)
    assert (reply.model, [each.index for each in reply.data], reply.model_extra) == ("vectors", [0, 1, 2], {})
    tokens = sum(map(len, tiny_tokenizer()(TEXTS)["input_ids"]))
    assert (reply.usage.prompt_tokens, reply.usage.total_tokens) == (tokens, tokens)
    (encoded,) = create(model="vectors", input=TEXTS[0], encoding_format="base64").data
    assert_close(np.frombuffer(base64.b64decode(encoded.embedding), "<f4"), expected[0])
    plain = server.answer(path="/v1/embeddings", json={"input": TEXTS[0], "encoding_format": None})
    assert plain["model"] == "vectors"  # It is the only one that embeds text.
    assert_close(plain["data"][0]["embedding"], expected[0])
    short = create(model="vectors", input=TEXTS, dimensions=5)
    assert_close([each.embedding for each in short.data], unit(np.array(expected)[:, :5]))
    (asked,) = create(model="vectors", input=QUERY, extra_body={"prompt_name": "query"}).data
    assert_close(asked.embedding, native(server, "vectors", [f"query: {QUERY}"])[0])
    assert len(create(model="vectors", input=["a"] * 2048).data) == 2048


def test_openai_is_told_of_a_cut_text(server):
    raw = openai_client(server).embeddings.with_raw_response.create(model="vectors", input=["a", LONG])
    assert raw.headers["x-haizen-truncated"] == "64 tokens; instances=1"
    assert raw.parse().warnings == ["truncated: 64 tokens; instances=1"]
    assert raw.parse().usage.total_tokens == 3 + 64


@pytest.mark.parametrize(
    ("given", "status", "param", "says"),
    [
        ({"input": ["a", ""]}, 400, None, "instance 1: the text is empty"),
        ({"input": []}, 400, "input", "input is empty"),
        ({"input": [5, 6]}, 400, "input", "check_embedding_ctx_length=False"),
        ({"input": [[5, 6]]}, 400, "input", "check_embedding_ctx_length=False"),
        ({"input": ["a", None]}, 400, "input", "a string or a list of strings"),
        ({"input": ["a"] * 2049}, 413, None, "the limit is 2,048"),
        ({"input": LONG, "extra_body": {"truncate": False}}, 400, None, "64"),
        ({"dimensions": 0}, 400, "dimensions", "dimensions"),
        ({"dimensions": 17}, 400, None, "16"),
        ({"encoding_format": "int8"}, 400, "encoding_format", "the choices are: base64, float"),
        ({"extra_body": {"dimension": 4}}, 400, "dimension", "did you mean 'dimensions'?"),
        ({"extra_query": {"dimensions": 4}}, 400, "dimensions", "give dimensions in the body"),
        ({"model": "vector"}, 404, None, "did you mean 'vectors'?"),
        ({"model": "ranker"}, 400, None, "'ranker' does not embed text"),
        ({"model": "photos"}, 400, None, "it takes image and gives classes"),
        ({"model": "bare"}, 400, None, "--task"),
        ({"model": "letters", "input": "words"}, 400, None, "does not embed text: it returned str"),
        ({"model": "letters", "dimensions": 1}, 400, "dimensions", "has no parameter 'dimensions'"),
        ({"model": "letters", "input": "fail"}, 500, None, "not finite"),
    ],
)
def test_openai_refusals_name_their_cause_and_are_not_retried(server, given, status, param, says):
    with pytest.raises(openai.APIStatusError) as refusal:
        openai_client(server).embeddings.create(**{"model": "vectors", "input": "a"} | given)
    assert (refusal.value.status_code, refusal.value.param) == (status, param)
    assert says in refusal.value.body["message"]
    assert refusal.value.request.headers["x-stainless-retry-count"] == "0"


def test_a_function_or_a_pipeline_embeds_too(server):
    for name, expected in (("letters", [[6, 3], [1, 0]]), ("doubled", [[12, 6], [2, 0]])):
        reply = openai_client(server).embeddings.create(model=name, input=["banana", "b"])
        assert [each.embedding for each in reply.data] == expected
        assert_close(
            server.answer(path=f"/hf/{name}/embed", json={"inputs": ["banana", "b"]}), unit(expected)
        )
        assert hub_client(server, name).feature_extraction(["banana", "b"]).tolist() == expected
    assert_close(hub_client(server, "letters").sentence_similarity("b", ["bb", "a"]), [1, 0.5**0.5])
    # This model's parameter has no hint.
    assert openai_client(server).embeddings.create(model="late", input="a").data[0].embedding == [1]


def test_a_function_of_a_list_is_told_what_to_write(tmp_path, monkeypatch):
    def vectors(name, decorator):
        function = "def predict(texts: list[str]):\n    return [[len(t)] for t in texts]"
        code = f"import haizen\n{decorator}\n{function}"
        predictor = FunctionPredictor(str(model(tmp_path, code, f"{name}.py")), "predict", name)
        call = embedding_call(name, predictor.description, ["banana"], {})
        return vectors_of(call, predictor.predict([call], alone=True)[0]).tolist()

    monkeypatch.syspath_prepend(tmp_path)  # This undoes the predictor's own change to the path too.
    advice = "@haizen.options(batch_size=32)"
    with pytest.raises(haizen.BadInput) as refusal:
        vectors("of_a_list", "")
    assert "def predict(text: str)" in str(refusal.value) and advice in str(refusal.value)
    assert vectors("of_a_batch", advice) == [[6]]


def test_the_list_of_models_serves_three_apis(server):
    client, listed = openai_client(server), server.get("/v1/models").json()
    assert [each.id for each in client.models.list()] == listed["models"] == [e["id"] for e in listed["data"]]
    assert "vectors" in listed["models"]
    entry, merged = client.models.retrieve("vectors"), server.get("/v1/models/vectors").json()
    assert (entry.id, entry.object, entry.owned_by) == ("vectors", "model", "haizen")
    assert merged.keys() - entry.to_dict().keys() == {"model_version_status", "name", "ready"}
    for absent in ("absent", "an/owners-model"):
        with pytest.raises(openai.NotFoundError) as refusal:
            client.models.retrieve(absent)
        assert refusal.value.code == "model_not_found"
    with pytest.raises(openai.AuthenticationError) as refusal:
        openai_client(server, "wrong").models.list()
    assert refusal.value.code == "invalid_api_key"
    assert server.get("/v1/models/absent").json() == {"error": "Could not find any versions of model absent"}


def test_cohere_lists_the_models(server):
    models = cohere.ClientV2(KEY, base_url=server.url).models
    assert [each.name for each in models.list().models] == server.get("/v1/models").json()["models"]
    (ranker,) = models.list(endpoint="rerank").models
    assert (ranker.name, ranker.endpoints, ranker.context_length) == ("ranker", ["rerank"], 64)
    assert models.get("vectors").endpoints == ["embed"]
    with pytest.raises(cohere.core.ApiError, match="no model named 'absent'"):
        models.get("absent")


def test_chat_and_audio_are_refused_in_openais_form(server):
    client = openai_client(server)
    with pytest.raises(openai.BadRequestError, match="does not generate text"):
        client.chat.completions.create(model="vectors", messages=[{"role": "user", "content": "hello"}])
    with pytest.raises(openai.BadRequestError, match="does not transcribe speech"):
        client.audio.transcriptions.create(model="vectors", file=("a.wav", b"RIFF"))


def test_langchains_token_ids_are_refused_and_the_named_setting_works(server, monkeypatch):
    ranks = {bytes([byte]): byte for byte in range(256)}
    table = tiktoken.Encoding("cl100k_base", pat_str=r".", mergeable_ranks=ranks, special_tokens={})
    monkeypatch.setitem(tiktoken.registry.ENCODINGS, table.name, table)  # So tiktoken downloads nothing.
    where = {"model": "vectors", "base_url": f"{server.url}/v1", "api_key": KEY}
    with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
        OpenAIEmbeddings(**where).embed_documents(TEXTS)
    embeddings = OpenAIEmbeddings(**where, check_embedding_ctx_length=False)
    assert_close(embeddings.embed_documents(TEXTS), native(server, "vectors", TEXTS))


@pytest.mark.slow
def test_openais_node_client(server, tmp_path):
    need(shutil.which("node") and shutil.which("npm"), "Node.js and npm are not installed")
    install = ["npm", "install", "--prefix", ".", "--no-package-lock", "--ignore-scripts", "--no-audit"]
    installed = subprocess.run(
        [*install, "--no-update-notifier", "openai@6.30.1"], cwd=tmp_path, capture_output=True, text=True
    )
    need(installed.returncode == 0, f"npm could not install OpenAI's client: {installed.stderr}")
    command = ["node", shutil.copy(FILES / "openai_client.mjs", tmp_path), f"{server.url}/v1", KEY, *TEXTS]
    finished = subprocess.run(command, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    told, expected = json.loads(finished.stdout), np.array(native(server, "vectors", TEXTS))
    for key, vectors in (("plain", expected), ("floats", expected), ("short", unit(expected[:, :4]))):
        assert_close([each["embedding"] for each in told[key]["data"]], vectors)
    assert told["names"] == server.get("/v1/models").json()["models"]
    assert (told["missing"]["kind"], told["missing"]["code"]) == ("NotFoundError", "model_not_found")
    assert told["ids"]["kind"] == "BadRequestError"


def scored(reply):
    return [(each.index, each.relevance_score) for each in reply.results]


def test_cohere_reranks(server):
    first, second = (kind(KEY, base_url=server.url) for kind in (cohere.Client, cohere.ClientV2))
    expected, asked = ranking(server), {"model": "ranker", "query": QUERY}
    for client in (first, second):
        reply = client.rerank(**asked, documents=TEXTS)
        assert_ranked(scored(reply), expected, "index")
        assert all(getattr(each, "document", None) is None for each in reply.results)
        assert reply.meta.tokens.input_tokens == sum(map(len, tiny_tokenizer()([QUERY] * 3, TEXTS).input_ids))
        assert_ranked(scored(client.rerank(**asked, documents=TEXTS, top_n=2)), expected[:2], "index")
        assert "truncated" in client.rerank(**asked, documents=[LONG]).meta.warnings[0]
    # This body names no model, and the documents' own "model" must not choose one.
    cars = [{"model": "vectors", "text": text} for text in TEXTS]
    reply = first.rerank(query=QUERY, documents=cars, return_documents=True, max_chunks_per_doc=1)
    assert [each.document.dict() for each in reply.results] == [cars[each["index"]] for each in expected]
    reply = first.rerank(**asked, documents=cars, rank_fields=["model", "text"])
    assert_ranked(scored(reply), ranking(server, [f"vectors\n{text}" for text in TEXTS]), "index")
    reply = second.rerank(**asked, documents=TEXTS, max_tokens_per_doc=1, priority=3)
    assert_ranked(scored(reply), ranking(server, ["the", "anna", "no"]), "index")
    for client, more, says in (
        (first, {"max_chunks_per_doc": 2}, "max_chunks_per_doc"),
        (first, {"rank_fields": ["title"]}, "'title'"),
        (first, {"top_n": 0}, "top_n"),
        (second, {"relevant_spans": {}}, "relevant_spans"),
        (second, {"documents": []}, "documents"),
        (second, {"model": "vectors"}, "does not rerank"),
    ):
        with pytest.raises(cohere.BadRequestError) as refusal:
            client.rerank(**asked | {"documents": TEXTS} | more)
        assert says in refusal.value.body["message"]


def test_jinas_dialect_returns_the_documents(server):
    expected = ranking(server)
    for path in ("/v1/rerank", "/rerank", "/hf/ranker/rerank"):
        reply = server.answer(path=path, json={"query": QUERY, "documents": TEXTS, "model": "ranker"})
        assert_ranked([(e["index"], e["relevance_score"]) for e in reply["results"]], expected, "index")
        assert [each["document"] for each in reply["results"]] == [
            {"text": TEXTS[e["index"]]} for e in expected
        ]
        assert (reply["model"], reply["usage"]["total_tokens"] > 0) == ("ranker", True)
    refused = server.post(path="/rerank", json={"query": QUERY, "documents": [LONG], "truncation": False})
    assert (refused.status_code, "64" in refused.json()["detail"]) == (400, True)


def test_cohere_embeds_with_the_models_own_prompts(server):
    first, second = (kind(KEY, base_url=server.url) for kind in (cohere.Client, cohere.ClientV2))
    many = TEXTS * 33  # The first client splits these into batches, and joins the replies.
    assert_close(first.embed(model="vectors", texts=many).embeddings, native(server, "vectors", many))
    for kind, prompt in (("search_query", "query: "), ("search_document", "passage: "), ("clustering", "")):
        reply = second.embed(model="vectors", texts=TEXTS, input_type=kind, embedding_types=["float"])
        assert_close(reply.embeddings.float_, native(server, "vectors", [prompt + text for text in TEXTS]))
    asked = {"model": "vectors", "texts": [LONG], "input_type": "clustering"}
    reply = second.embed(**asked, truncate="START", output_dimension=4)
    expected = native(server, "vectors", [LONG], truncation_direction="left", dimensions=4)
    assert_close(reply.embeddings.float_, expected)
    for more, says in (
        ({"truncate": "NONE"}, "64"),
        ({"embedding_types": ["int8"]}, "'int8'"),
        ({"max_tokens": 5}, "max_tokens"),
        ({"images": ["data:image/png;base64,AAAA"]}, "images"),
    ):
        with pytest.raises(cohere.BadRequestError) as refusal:
            second.embed(**asked, **more)
        assert says in refusal.value.body["message"]


def test_inference_client_embeds(server):
    client, expected = hub_client(server, "vectors"), native(server, "vectors", TEXTS)
    assert_close(client.feature_extraction(TEXTS[0]), unit(expected[:1]))
    assert_close(client.feature_extraction(TEXTS, normalize=False), expected)
    options = {"prompt_name": "query", "dimensions": 4, "truncation_direction": "left", "truncate": True}
    assert_close(
        client.feature_extraction(LONG, **options), unit(native(server, "vectors", [LONG], **options))
    )
    assert_close(client.sentence_similarity(TEXTS[0], TEXTS[1:]), unit(expected[1:]) @ unit(expected)[0])
    # Without a provider, the client refuses these two calls itself.
    client = InferenceClient(client.model, token=KEY, provider="hf-inference")
    assert client.health_check()
    info = client.get_endpoint_info()
    assert (info["model_type"], info["max_input_length"]) == ({"embedding": {"pooling": "mean"}}, 64)
    assert (info["model_id"], info["model_dtype"], info["auto_truncate"]) == ("vectors", "float32", True)


def test_inference_client_on_text(server):
    def classified(instance, **parameters):
        return server.answer(
            path="/predict/nli", params={"signature": "classify", **parameters}, json=instance
        )

    nli, text = hub_client(server, "nli"), TEXTS[1]
    assert_ranked(labelled(nli.text_classification(text)), classified({"text": text}))
    options = {"top_k": 2, "function_to_apply": "none"}
    assert_ranked(labelled(nli.text_classification(text, **options)), classified({"text": text}, **options))
    for options in ({}, {"multi_label": True, "hypothesis_template": "about {}"}):
        (expected,) = native(server, "nli", [{"text": text, "labels": ["cat", "city"]}], **options)
        assert_ranked(labelled(nli.zero_shot_classification(text, ["cat", "city"], **options)), expected)

    for strategy, key in ((None, "entity_group"), ("none", "entity")):
        found = hub_client(server, "ner").token_classification(text, aggregation_strategy=strategy)
        (expected,) = native(server, "ner", [text], aggregation_strategy=strategy)
        assert expected
        assert_ranked([(each[key], each.score) for each in found], expected)
        assert [(e.word, e.start, e.end) for e in found] == [
            (e["text"], e["start"], e["end"]) for e in expected
        ]

    qa, instance = hub_client(server, "qa"), {"question": QUERY, "context": text}
    assert dict(qa.question_answering(QUERY, text)) == pytest.approx(native(server, "qa", [instance])[0])
    (expected,) = native(server, "qa", [instance], top_k=2)
    assert_ranked(
        [(e.answer, e.score) for e in qa.question_answering(QUERY, text, top_k=2)], expected, "answer"
    )

    for options in ({}, {"targets": ["cat", "dog"], "top_k": 1}):
        found = hub_client(server, "mask").fill_mask("the [MASK] is good", **options)
        (expected,) = native(server, "mask", ["the [MASK] is good"], **options)
        assert_ranked([(each.token_str, each.score) for each in found], expected)
        assert [(e.token, e.sequence) for e in found] == [(e["token"], e["sequence"]) for e in expected]


def test_inference_client_on_pictures(server):
    for options in ({}, {"top_k": 2, "function_to_apply": "sigmoid"}):  # Any parameter switches to JSON.
        found = hub_client(server, "photos").image_classification(PHOTO, **options)
        assert_ranked(labelled(found), for_a_photo(server, "photos", **options))
    spots = hub_client(server, "spots")
    boxes = {e.label: (e.box.xmin, e.box.ymin, e.box.xmax, e.box.ymax) for e in spots.object_detection(PHOTO)}
    assert boxes == {"red": (40, 80, 80, 120), "blue": (280, 0, 320, 40)}
    assert {type(corner) for corner in boxes["red"]} == {int}
    assert spots.object_detection(PHOTO, threshold=1) == []
    negative = hub_client(server, "negative").image_to_image(saved(Image.new("RGB", (32, 16)), "JPEG"))
    assert (negative.format, negative.size, negative.getpixel((0, 0))) == ("PNG", (32, 16), (255, 255, 255))
    regions = hub_client(server, "regions").image_segmentation(PHOTO, subtask="semantic")
    expected = for_a_photo(server, "regions")
    assert [each.label for each in regions] == [each["label"] for each in expected]
    for each, twin in zip(regions, expected, strict=True):
        assert each.mask.tobytes() == Image.open(io.BytesIO(base64.b64decode(twin["mask"]["b64"]))).tobytes()
    assert_close(server.answer(PHOTO, "/hf/colours"), for_a_photo(server, "colours"))


def test_inference_client_on_tables(server):
    rows = NUMBERS[COLUMNS[::-1]].head(20)
    table, records = rows.to_dict("list"), rows.to_dict("records")
    grades = [ranked[0]["label"] for ranked in native(server, "grades", records)]
    assert len(set(grades)) > 1
    assert hub_client(server, "grades").tabular_classification(table) == grades
    as_strings = rows.astype(str).to_dict("list")  # The client's own example sends numbers so.
    # The client refuses its own `tabular_regression` for a URL, and this method sends the same body.
    amounts = hub_client(server, "amounts").tabular_classification(as_strings)
    assert amounts == native(server, "amounts", records)


@pytest.mark.parametrize(
    ("name", "task", "arguments", "options", "says"),
    [
        ("vectors", "feature_extraction", [LONG], {"truncate": False}, "64"),
        ("vectors", "feature_extraction", ["a"], {"encoding_format": "base64"}, "encoding_format"),
        ("vectors", "zero_shot_classification", ["a", ["b"]], {}, "candidate_labels"),
        ("qa", "question_answering", ["a", "b"], {"max_question_len": 3}, "no parameter 'max_question_len'"),
        ("negative", "image_to_image", [PHOTO, "a cat"], {}, "no parameter 'prompt'"),
        ("regions", "image_segmentation", [PHOTO], {"subtask": "panoptic"}, "subtask"),
        ("regions", "image_segmentation", [PHOTO], {"threshold": 0.5}, "no parameter 'threshold'"),
        ("grades", "tabular_classification", [{"length": [1], "count": []}], {}, "lengths differ"),
        ("ner", "image_classification", [PHOTO], {}, "takes JSON"),
        ("bare", "image_classification", [PHOTO], {}, "--task"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_inference_client_is_refused_by_name(server, name, task, arguments, options, says):
    with pytest.raises(HfHubHTTPError) as refusal:
        getattr(hub_client(server, name), task)(*arguments, **options)
    assert refusal.value.response.status_code == 422
    assert says in refusal.value.server_message


def test_teis_routes(server):
    vectors = unit(native(server, "vectors", TEXTS))
    sentences = {"source_sentence": TEXTS[0], "sentences": TEXTS[1:]}
    for embedder, ranker in (("", ""), ("/hf/vectors", "/hf/ranker")):
        assert_close(server.answer(path=f"{embedder}/embed", json={"inputs": TEXTS[0]}), vectors[:1])
        cosines = server.answer(path=f"{embedder}/similarity", json={"inputs": sentences})
        assert_close(cosines, vectors[1:] @ vectors[0])
        for options in ({}, {"raw_scores": True, "truncation_direction": "Left"}):
            body = {"query": QUERY, "texts": [*TEXTS, LONG], "return_text": bool(options), **options}
            found = server.answer(path=f"{ranker}/rerank", json=body)
            expected = ranking(server, body["texts"], **options)
            assert_ranked([(each["index"], each["score"]) for each in found], expected, "index")
            assert all(e.get("text") == (body["texts"][e["index"]] if options else None) for e in found)

    assert server.answer(path="/rerank", json={"query": QUERY, "texts": ["a"], "documents": None})[0]["score"]
    found = server.answer(path="/hf/ranker", json={"inputs": {"query": QUERY, "documents": TEXTS}})
    assert_ranked([(each["index"], each["score"]) for each in found], ranking(server), "index")

    def predicted(inputs, name="nli", **options):
        return server.answer(path=f"/hf/{name}/predict", json={"inputs": inputs, **options})

    instances = [{"text": "cat"}, {"text": "cat", "text_pair": "dog"}]
    one, pair = server.answer(path="/predict/nli?signature=classify", json=instances)["predictions"]
    assert_ranked(labelled(predicted("cat")), one)
    assert_ranked(labelled(predicted(["cat", "dog"])), pair)
    for found, expected in zip(predicted([["cat"], ["cat", "dog"]]), (one, pair), strict=True):
        assert_ranked(labelled(found), expected)
    (logit,) = predicted([QUERY, "cat"], "ranker", raw_scores=True)
    assert_close(logit["score"], ranking(server, ["cat"], raw_scores=True)[0]["score"])
    for inputs, status, kind in ((["a", "b", "c"], 422, "Validation"), ([], 400, "Empty")):
        reply = server.post(path="/hf/nli/predict", json={"inputs": inputs})
        assert (reply.status_code, reply.json()["error_type"]) == (status, kind)
    assert server.get("/hf/nli/info").json()["model_type"]["classifier"]["label2id"]["entailment"] == 2
    assert server.get("/hf/ranker/info").json()["model_type"].keys() == {"reranker"}
    assert "several models" in server.get("/info").json()["error"]
    assert server.get("/health", headers=bearer("wrong")).status_code == 200


def test_the_fronts_own_errors_have_each_apis_form(server):
    def statuses(*arguments, **options):
        return {status for status, _ in on_every_route(server, *arguments, **options)}

    assert statuses("vectors", headers=bearer("wrong")) == {401}
    assert statuses("vectors", headers={"origin": "https://pages.example"}) == {403}
    assert statuses("absent") == {404}
    assert statuses("vectors", {"more": "a" * 2_000_000}) == {413}
    assert statuses("vectors", headers={"content-encoding": "br"}) == {415}
    assert {status for status, _ in server.while_unready} == {503}
    for reply in (*server.health_while_unready, server.unnamed_while_unready):
        assert (reply.status_code, reply.json()["error_type"]) == (503, "Unhealthy")
    slow = bearer(server.api.create_key("slow", rate=0.001)["key"])
    wait_until(lambda: server.get("/v1/models", headers=slow).status_code == 429)
    assert statuses("vectors", headers=slow) == {429}
    for path, (_, api) in ROUTES.items():
        reply = server.get(path.format("vectors"))
        assert (reply.status_code, reply.headers["allow"]) == (405, "POST")
        assert "takes POST" in message_in(reply, api)
    for path, key in (("/v1/embeddings", "input"), ("/v2/embed", "texts"), ("/embed", "inputs")):
        body = {"model": "letters", key: ["slowly"]}
        reply = server.post(path=path, json=body, headers={"x-request-timeout": "0.05"})
        assert (reply.status_code, "no answer within" in message_in(reply, ROUTES[path][1])) == (504, True)
    assert "/hf/NAME has: embed" in message_in(server.get("/hf/vectors/tokenize"), "tei")


def test_a_keys_scope_holds_however_the_body_names_a_model(server):
    key = server.api.create_key("scoped", endpoints=["letters"])["key"]
    assert [each.id for each in openai_client(server, key).models.list()] == ["letters"]
    for name in ("vectors", "absent"):
        assert {status for status, _ in on_every_route(server, name, headers=bearer(key))} == {403}
    assert server.get("/info", headers=bearer(key)).json()["model_id"] == "letters"
    for body, says in (
        (b'{"model": "letters", "input": "a", "model": "vectors"}', "given twice"),
        (b'{"\\u006dodel": "vectors", "input": "a"}', "the request went to 'letters'"),
        ('{"model": "vectors", "input": "a"}'.encode("utf-16"), "the request went to 'letters'"),
        (b'{"model": ["letters"], "input": "a"}', "model must be the name of an endpoint"),
    ):
        reply = server.post(body, "/v1/embeddings", headers=bearer(key))
        assert (reply.status_code, says in message_in(reply, "openai")) == (400, True)
    large = {"input": ['"model": "vectors" \\' * 30_000] * 2, "model": "letters"}
    assert server.answer(path="/v1/embeddings", json=large, headers=bearer(key))["model"] == "letters"


def test_only_a_model_that_the_server_awaits_holds_up_a_request_that_names_none():
    async def scenario():
        server = build_server(ServerConfig(Limits()))
        api = Api(server, error_result)
        server.add("ready").deployment.description = MODELS["text"]
        loading = server.add("loading")
        with pytest.raises(NotReady, match="loading is still being prepared"):
            api.the_only_one(EMBED)
        loading.is_awaited = False  # As one is that a client has added, or that failed and is not essential.
        assert api.the_only_one(EMBED).name == "ready"
        with pytest.raises(NotReady):
            api.the_only_one(RERANK)
        await server.stop()

    asyncio.run(scenario())


def test_a_shadow_of_a_reranker_is_judged_by_its_best_document():
    def answer(order, scores):
        return [[{"index": index, "score": score} for index, score in zip(order, scores, strict=True)]]

    live = summary_of(answer([1, 0, 2], [0.9, 2e-5, 1e-5]), b"")
    assert summary_of(answer([1, 2, 0], [0.89, 3e-5, 2e-5]), live) == AGREES
    assert b"document 0" in summary_of(answer([0, 1, 2], [0.9, 2e-5, 1e-5]), live)


def test_splits_shadows_metrics_and_capture_apply(server, tmp_path):
    for number in (1, 2):
        source = model(tmp_path / str(number), f"def predict(text: str):\n    return [{number}.0]\n")
        server.api.deploy("split", source, **{"weight": 50} if number == 2 else {})
    create = openai_client(server).embeddings.with_raw_response.create

    def versions(**headers):
        replies = [create(model="split", input="a text to keep", extra_headers=headers) for _ in range(10)]
        assert all(e.parse().data[0].embedding == [int(e.headers["x-haizen-version"])] for e in replies)
        return {each.headers["x-haizen-version"] for each in replies}

    assert versions() == {"1", "2"}
    server.api.traffic("split", sticky="X-User")
    assert len(versions(**{"X-User": "anna"})) == 1
    server.api.traffic("split", {1: 100}, shadow={2: 100})
    assert versions() == {"1"}
    wait_until(lambda: server.api.endpoint("split")["shadow"]["disagreed"])
    assert server.metric("haizen_requests_total", endpoint="split", status="200") == 30
    kept = wait_until(lambda: list(server.captured.glob("split/inputs/[0-9]*.txt")))
    assert kept[0].read_text() == "a text to keep"
