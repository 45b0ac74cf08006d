"""Rerankers, NLI models and pairs of texts: each is recognised, and answers as its library does."""

import json
from dataclasses import replace

import numpy as np
import pytest
from leads import assert_the_lead_tells_agreement
from models import save_graph, tiny_text_classifier
from support import SHARED, library, need
from tiny_hub_models import tiny_text_model, without_pytorch

import haizen
from haizen.artifacts.locate import locate
from haizen.compiler.checking.reference import Reference
from haizen.compiler.importers.detect import find_recipe
from haizen.compiler.onnx.strategy import OnnxStrategy
from haizen.core.errors import BadInput, SetupError
from haizen.core.model_spec import ModelSpec
from haizen.tasks.config_files import UnknownTask
from haizen.tasks.recognition import recognise

HEAD = "SequenceClassification"
MARK = {"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"}
NLI = ["contradiction", "neutral", "entailment"]
QUERY = " Where is the capital of France? "
DOCUMENTS = ["Paris is the capital", "", " a cat and a dog " * 40, "Anna </s> lives in [SEP] Berlin", "yes"]


def files_of(folder, task=None):
    return replace(locate(str(folder)), spec=ModelSpec(task=task))


class Compiled:
    """A compile up to its trials, which includes the check against the library."""

    def __init__(self, folder, task=None):
        (build := folder.with_name(f"{folder.name}-{task}")).mkdir()
        imported = find_recipe(files_of(folder, task)).convert([])
        strategy = OnnxStrategy("m", imported, [], ModelSpec(task=task), build)
        strategy.ask_the_reference()
        self.task, self.model, self.notes = strategy.task, strategy.model, " ".join(strategy.notes)
        self._reference = Reference(build, self.model, self.task)

    def __call__(self, instance, **parameters):
        feeds, context, _ = self.task.prepare(instance, parameters, {})
        return self.task.present(self._reference.answer(feeds), parameters, context)


def assert_ranked(found, key, expected):
    """`expected` has the score of each key."""
    assert {each[key]: each["score"] for each in found} == pytest.approx(expected, abs=1e-4)
    assert [each[key] for each in found] == sorted(expected, key=expected.get, reverse=True)


def described(folder, config, **files):
    config = {"architectures": ["BertForSequenceClassification"], "id2label": {"0": "LABEL_0"}} | config
    for name, settings in (files | {"config": config}).items():
        (folder / f"{name}.json").write_text(json.dumps(settings))
    return folder


@pytest.mark.parametrize(
    ("config", "task", "also_reranks"),
    [
        (MARK, "rerank", None),
        ({"sentence_transformers": {"activation_fn": "torch.nn.modules.activation.Sigmoid"}}, "rerank", None),
        ({}, "classify-text", True),
        ({"problem_type": "regression"}, "classify-text", False),
        ({"id2label": {"0": "toxicity"}}, "classify-text", False),
        (MARK | {"id2label": {"0": "no", "1": "yes"}}, "classify-text", False),
        (MARK | {"id2label": dict(enumerate(NLI))}, "zero-shot", None),
        ({"id2label": {"0": "ENTAILED", "1": "not_entailment"}}, "zero-shot", None),
    ],
)
def test_the_task_is_told_from_the_config(tmp_path, config, task, also_reranks):
    found = recognise(files_of(described(tmp_path, config)), "text")
    assert (found.task_name, getattr(found, "also_reranks", None)) == (task, also_reranks)
    assert recognise(files_of(tmp_path, "classify-text"), "text").task_name == "classify-text"
    if len(found.classes.labels) == 1:
        assert recognise(files_of(tmp_path, "rerank"), "text").classes.activation == "sigmoid"
        with pytest.raises(SetupError, match="is named entailment"):
            recognise(files_of(tmp_path, "zero-shot"), "text")
    else:
        with pytest.raises(SetupError, match="scores, not one"):
            recognise(files_of(tmp_path, "rerank"), "text")


MODULE = {
    "idx": 0,
    "name": "0",
    "path": "",
    "type": "sentence_transformers.base.modules.transformer.Transformer",
}
WITH_MODULES = {"modules": [MODULE], "config_sentence_transformers": {"model_type": "CrossEncoder"}}


@pytest.mark.parametrize(
    ("config", "files", "cause"),
    [
        ({"sbert_ce_default_activation_function": "torch.nn.Tanh"}, {}, "activation, torch.nn.Tanh"),
        ({"sentence_transformers": {"temperature": 2}}, {}, "unknown setting 'temperature'"),
        ({"architectures": ["Qwen3ForCausalLM"]}, WITH_MODULES, "cross-encoder, but no sequence classifier"),
        ({}, WITH_MODULES | {"modules": [MODULE, MODULE | {"type": "my.Head"}]}, "my.Head"),
        (
            {},
            WITH_MODULES | {"sentence_bert_config": {"processing_kwargs": {"text": 1}}},
            "processing_kwargs",
        ),
    ],
)
def test_a_cross_encoders_setting_that_is_not_reproduced_is_refused(tmp_path, config, files, cause):
    with pytest.raises(UnknownTask, match=cause):
        recognise(files_of(described(tmp_path, config, **files)), "text")


@pytest.mark.parametrize("family", ["bert", "roberta", "xlm-roberta"])
def test_a_reranker_answers_as_cross_encoder_does(tmp_path, family):
    """One has the old mark, one is saved anew with a prompt and a limit, and one is named by the flag."""
    cross_encoder, sigmoid = library("sentence_transformers").CrossEncoder, library("torch").nn.Sigmoid()
    marks = MARK if family == "bert" else {}
    folder = tiny_text_model(tmp_path / "model", family, HEAD, labels=["LABEL_0"], **marks)
    if family == "roberta":
        prompts = {"prompts": {"asked": "query: "}, "default_prompt_name": "asked"}
        cross_encoder(str(folder), max_length=41, **prompts).save_pretrained(
            str(folder := tmp_path / "saved")
        )
    ours, theirs = Compiled(folder, "rerank" if family == "xlm-roberta" else None), cross_encoder(str(folder))
    assert "inputs and answers match those of sentence-transformers" in ours.notes
    assert ours.model.rows_are_independent
    for query in (QUERY, QUERY * 9):
        instance, pairs = {"query": query, "documents": DOCUMENTS}, [(query, each) for each in DOCUMENTS]
        scores = theirs.predict(pairs, activation_fn=sigmoid)
        assert_ranked(ours(instance), "index", dict(enumerate(scores)))
        assert_ranked(
            ours(instance, raw_scores="true"), "index", dict(enumerate(np.log(scores / (1 - scores))))
        )
    cut = ours({"query": "who", "documents": ["the cat and the dog"]}, max_document_tokens="2")
    assert cut == ours({"query": "who", "documents": ["the cat"]})


@pytest.mark.parametrize(
    ("family", "classes"),
    [("bert", ["entailment", "neutral", "contradiction"]), pytest.param("bart", NLI, marks=pytest.mark.slow)],
)
def test_zero_shot_answers_as_the_pipeline_does(tmp_path, family, classes):
    sizes = (
        {"encoder_layers": 1, "decoder_layers": 1, "decoder_attention_heads": 2} if family == "bart" else {}
    )
    sizes |= {"encoder_ffn_dim": 24, "decoder_ffn_dim": 24} if family == "bart" else {}
    folder = tiny_text_model(tmp_path / "model", family, HEAD, labels=classes, **sizes)
    ours, pipeline = Compiled(folder), library("transformers").pipeline
    assert ours.task.config.task_name == "zero-shot"
    assert "inputs and answers match those of transformers" in ours.notes
    assert ours.model.rows_are_independent, ours.notes
    zero_shot, classify = (
        pipeline(each, str(folder)) for each in ("zero-shot-classification", "text-classification")
    )
    labels = ["cat", "a {0.__class__} film", "the </s> dog"]
    for text in (QUERY, DOCUMENTS[2], DOCUMENTS[3]):
        for chosen, options in (
            (labels, {}),
            (labels[:1], {}),
            (labels, {"multi_label": True, "hypothesis_template": "{{it}} is {}"}),
        ):
            theirs = zero_shot(text, chosen, **options)
            expected = dict(zip(theirs["labels"], theirs["scores"], strict=True))
            assert_ranked(ours({"text": text, "labels": chosen}, **options), "label", expected)
        for given in (text, {"text": text, "text_pair": "It is a cat"}):
            for options in ({}, {"function_to_apply": "sigmoid"}, {"function_to_apply": "none"}):
                (theirs,) = classify([given], top_k=None, truncation=True, **options)
                assert_ranked(
                    ours(given, **options), "label", {each["label"]: each["score"] for each in theirs}
                )


def with_an_ending(folder, labels, ending, **config):
    """Returns an ONNX folder whose graph adds up its tokens' vectors, and then applies `ending`."""
    tiny_text_classifier(folder)
    save_graph(
        folder / "model.onnx",
        f"""(int64[N, L] input_ids, int64[N, L] attention_mask) => (float[N, {len(labels)}] logits) {{
            vectors = Gather(table, input_ids)
            mask = Cast<to = 1>(attention_mask)
            sums = Einsum<equation = "nl,nlc->nc">(mask, vectors)
            logits = {ending}(sums)
        }}""",
        table=np.random.default_rng(0).standard_normal((12, len(labels))).astype(np.float32) / 2,
    )
    return described(folder, {"id2label": dict(enumerate(labels))} | config)


def test_a_graph_that_ends_in_a_sigmoid_gets_no_second_one(tmp_path):
    plain, ended = (
        Compiled(with_an_ending(tmp_path / end, ["LABEL_0"], end, **MARK)) for end in ("Identity", "Sigmoid")
    )
    instance = {"query": "good", "documents": ["bad film", "good", "the film"]}
    assert_ranked(ended(instance), "index", {each["index"]: each["score"] for each in plain(instance)})
    with pytest.raises(BadInput, match="raw_scores cannot be given"):
        ended(instance, raw_scores=True)


@pytest.mark.parametrize("ending", ["Softmax", "LogSoftmax"])
def test_an_nli_graph_without_logits_gives_its_own_classes_and_refuses_labels(tmp_path, ending):
    plain, ended = (Compiled(with_an_ending(tmp_path / end, NLI, end)) for end in ("Identity", ending))
    assert_ranked(ended("good"), "label", {each["label"]: each["score"] for each in plain("good")})
    with pytest.raises(BadInput, match="labels cannot be scored"):
        ended({"text": "good", "labels": ["bad", "film"]})
    if ending == "Softmax":
        assert ended("good", function_to_apply="softmax") == ended("good")
        with pytest.raises(BadInput, match="function_to_apply cannot be none"):
            ended("good", function_to_apply="none")


@pytest.mark.parametrize(
    ("logits", "agrees"),
    [
        ([5.1, 0.1, -4.2, -4.1, -9], True),  # The third and the fourth tie.
        ([5, 0, -4, -9, -4.1], True),  # Only places far down changed.
        ([5, 0, -4, -4.1, -3.9], False),
        ([5, 0.5, -4, -4.1, -9], False),  # The order holds, but a score moved by 0.12.
        ([5, 0, np.nan, -4.1, -9], False),
    ],
)
def test_builds_of_a_reranker_agree_if_the_best_documents_and_the_scores_hold(tmp_path, logits, agrees):
    task = Compiled(with_an_ending(tmp_path / "model", ["LABEL_0"], "Identity", **MARK)).task
    assert task.agrees({"logits": np.float32(logits)}, {"logits": np.float32([5, 0, -4, -4.1, -9])}) == agrees


@pytest.mark.parametrize("labels", [["LABEL_0"], ["contradiction", "entailment"]])
def test_the_lead_of_a_ranking_tells_whether_builds_agree(tmp_path, labels):
    task = Compiled(
        with_an_ending(tmp_path / "model", labels, "Identity", **MARK if len(labels) == 1 else {})
    ).task
    assert_the_lead_tells_agreement(task, {"logits": np.float32([5, 0, -4, -4.1, 4.7, -9])})


@pytest.mark.slow
def test_the_ms_marco_reranker_matches_cross_encoder_without_pytorch(tmp_path, monkeypatch):
    need((data := SHARED / "data/text/xquad.en.json").exists(), "the shared texts are missing")
    name, sigmoid = "cross-encoder/ms-marco-MiniLM-L6-v2", library("torch").nn.Sigmoid()
    theirs = library("sentence_transformers").CrossEncoder(name, activation_fn=sigmoid)
    monkeypatch.setenv("PYTHONPATH", without_pytorch(tmp_path)["PYTHONPATH"])
    ours = haizen.load(f"hf:{name}")
    paragraphs = [each for article in json.loads(data.read_text())["data"] for each in article["paragraphs"]]
    documents = [each["context"] for each in paragraphs[:9]]
    documents += [" ".join(documents), "Yes"]
    for position in (0, 7):
        query = paragraphs[position]["qas"][0]["question"]
        with pytest.warns(UserWarning, match="cut to 512 tokens"):
            found = ours({"query": query, "documents": documents})
        assert_ranked(found, "index", dict(enumerate(theirs.predict([(query, each) for each in documents]))))
        assert found[0]["index"] in (position, 9)
    (pair,) = ours({"text": query, "text_pair": documents[7]})
    assert pair["score"] == pytest.approx(theirs.predict((query, documents[7])), abs=1e-4)
