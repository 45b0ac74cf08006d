"""Embeddings: what the flags say of a model, and what its modules and a request do to a vector."""

import json
import shutil
import sys
import warnings
from typing import get_args

import numpy as np
import pytest
from models import WORDS, save_graph, tiny_text_classifier
from safetensors.numpy import save_file
from support import library

from haizen.artifacts.files import ModelFiles
from haizen.artifacts.locate import locate
from haizen.compiler import prepare
from haizen.core.errors import BadInput, ModelError, SetupError
from haizen.core.messages import JSON_TYPE, Request, Target
from haizen.core.model_spec import CompileOrder, ModelSpec
from haizen.core.predictor import PREDICTORS
from haizen.core.settings import MB
from haizen.core.task_schema import ModelFacts
from haizen.modalities.values import to_json
from haizen.modalities.vectors import checked_vector
from haizen.runtime.codec import codec_named
from haizen.runtime.python.load import Model
from haizen.tasks.embed.config import Activation

TABLE = np.random.default_rng(0).standard_normal((len(WORDS), 6)).astype(np.float32)
TEXT = "the film was good"
TOKENS = TABLE[[WORDS.index(word) for word in TEXT.split()]]


def encoder(folder):
    """An ONNX folder with no modules.json, whose vector for a token is a row of `TABLE`."""
    tiny_text_classifier(folder)
    save_graph(
        folder / "model.onnx",
        """(int64[N, L] input_ids, int64[N, L] attention_mask) => (float[N, L, 6] last_hidden_state) {
            last_hidden_state = Gather(table, input_ids)
        }""",
        table=TABLE,
    )
    return write(folder, {"config.json": {"architectures": ["TinyModel"], "hidden_size": 6}})


def write(folder, files):
    for name, settings in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps(settings))
    return folder


def modules(*kinds):
    return [
        {
            "idx": n,
            "name": str(n),
            "path": f"{n}_{kind}" * (n > 0),
            "type": f"sentence_transformers.models.{kind}",
        }
        for n, kind in enumerate(("Transformer", "Pooling", *kinds))
    ]


def predictor_of(source, **settings):
    """Compiles in this process, which is quicker than `haizen.load`."""
    launch = prepare.prepare(CompileOrder("m", ModelSpec(source=str(source), **settings)))
    return PREDICTORS[launch.predictor](**launch.arguments, is_always_alone=True)


def loaded(source, **settings):
    return Model(predictor_of(source, **settings))


def unit(vector):
    return pytest.approx(vector / np.linalg.norm(vector), abs=1e-5)


def test_a_folder_without_modules_is_pooled_as_the_flags_say(tmp_path):
    folder = encoder(tmp_path / "m")
    assert loaded(folder, task="embed", pooling="mean")(TEXT) == pytest.approx(TOKENS.mean(0), abs=1e-5)
    assert loaded(folder, pooling="cls", normalize=True)(TEXT) == unit(TOKENS[0])


def test_every_codec_writes_the_same_float32_and_none_writes_a_nan(tmp_path):
    predictor = predictor_of(encoder(tmp_path / "m"), pooling="mean")
    expected = Model(predictor)(TEXT)
    assert (type(expected), type(expected[0])) == (list, float)

    def reply(codec, method, body):
        query = Target("m", 1, method, MB).packed() if method else b""
        request = Request(json.dumps(body).encode(), [JSON_TYPE], query, codec)
        call, encode = codec_named(codec).decode(request, predictor.description)
        return encode(call, *predictor.predict([call], alone=True)).body

    found = [
        json.loads(reply("native", "", {"text": TEXT})),
        json.loads(reply("native", "", [TEXT]))["predictions"][0],
        json.loads(reply("openai", "embeddings", {"input": TEXT}))["data"][0]["embedding"],
        json.loads(reply("tfserving-rest", "predict", {"instances": [TEXT]}))["predictions"][0],
    ]
    assert np.array(found, np.float32).tolist() == [expected] * len(found)
    with pytest.raises(ModelError, match="not finite"):
        predictor.task_build.task.present({"embedding": np.float32([1, np.nan])}, {"dimensions": 1}, None)


@pytest.mark.parametrize("beside", ["", "null"])
def test_any_float32_reads_back_from_json(beside):
    # The shortest digits of the first lie so near a tie that they round wrongly by way of a double.
    bits = [0x15AE43FD, 0x95AE43FD, 0, 1, 1 << 31, *np.random.default_rng(0).integers(0, 0x7F800000, 5000)]
    vector = checked_vector(np.array(bits, np.uint32).view(np.float32))
    assert np.float32(json.loads(to_json([vector, beside]))[0]).view(np.uint32).tolist() == bits


def test_a_flag_that_does_not_fit_the_model_is_refused_with_the_reason(tmp_path):
    bare, classifier = encoder(tmp_path / "bare"), tiny_text_classifier(tmp_path / "classifier")
    pooled = {"modules.json": modules(), "1_Pooling/config.json": {"pooling_mode": "mean"}}
    for source, settings, reason in [
        (bare, {"task": "embed"}, "cannot do the task embed, .* give --pooling mean"),
        (bare, {"task": "classify-text"}, "cannot do the task classify-text, .* classifier"),
        (bare, {"task": "tensors", "pooling": "cls"}, "--pooling is a setting of --task embed"),
        (bare / "model.onnx", {"pooling": "cls"}, "give a folder that holds the model and its tokenizer"),
        (classifier, {"pooling": "mean"}, "'logits', is not the tokens' vectors"),
        (write(encoder(tmp_path / "own"), pooled), {"pooling": "cls"}, "its own pooling is mean"),
    ]:
        with pytest.raises(SetupError, match=reason):
            loaded(source, **settings)


def dense(folder, path, inputs, outputs, **settings):
    """Writes a Dense module, and returns its weight and its bias."""
    random = np.random.default_rng(inputs)
    weight, bias = (random.standard_normal(shape, np.float32) for shape in ((outputs, inputs), outputs))
    write(folder, {f"{path}/config.json": {"in_features": inputs, "out_features": outputs, **settings}})
    save_file({"linear.weight": weight, "linear.bias": bias}, folder / path / "model.safetensors")
    return weight, bias


def test_dense_weights_are_in_the_caches_key_and_travel_in_the_bundle(tmp_path):
    folder = encoder(tmp_path / "m")
    write(folder, {"modules.json": modules("Dense"), "1_Pooling/config.json": {"pooling_mode": "mean"}})
    weight, bias = dense(folder, "2_Dense", 6, 4)
    assert loaded(folder)(TEXT) == pytest.approx(np.tanh(weight @ TOKENS.mean(0) + bias), abs=1e-5)
    save_file({"linear.weight": weight, "linear.bias": -bias}, folder / "2_Dense/model.safetensors")
    prepare.write_bundle(CompileOrder("m", ModelSpec(source=str(folder)), str(tmp_path / "m.haizen")))
    shutil.rmtree(folder)
    expected = np.tanh(weight @ TOKENS.mean(0) - bias)
    assert loaded(tmp_path / "m.haizen")(TEXT) == pytest.approx(expected, abs=1e-5)
    assert loaded(tmp_path / "m.haizen", normalize=True)(TEXT) == unit(expected)
    with pytest.raises(SetupError, match="it is a bundle for embed, so give the model"):
        loaded(tmp_path / "m.haizen", task="classify-text")


def test_dense_weights_are_fetched_with_a_remote_model(tmp_path, monkeypatch):
    remote, here = encoder(tmp_path / "remote"), tmp_path / "here"
    write(remote, {"modules.json": modules("Dense"), "1_Pooling/config.json": {"pooling_mode": "cls"}})
    weight, bias = dense(remote, "2_Dense", 6, 3, activation_function="torch.nn.modules.linear.Identity")

    def fetch(name):
        (here / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(remote / name, here / name)

    files = ModelFiles("hf:a/b", here, locate(str(remote)).names, is_folder=True, fetch=fetch)
    monkeypatch.setattr("haizen.artifacts.locate.hub_files", lambda source, refresh: files)
    assert loaded("hf:a/b")(TEXT) == pytest.approx(weight @ TOKENS[0] + bias, abs=1e-5)


def test_a_dense_module_that_cannot_be_reproduced_is_refused(tmp_path, monkeypatch):
    folder = encoder(tmp_path / "m")
    pooling = {"pooling_mode": "mean", "embedding_dimension": 6}
    write(folder, {"modules.json": modules("Dense"), "1_Pooling/config.json": pooling})

    def refusal():
        with pytest.raises(SetupError) as raised:
            loaded(folder, task="embed")
        return str(raised.value)

    assert "lacks its config.json or its model.safetensors" in refusal()
    dense(folder, "2_Dense", 5, 4)
    assert "takes 5 numbers, but is given 6" in refusal()
    dense(folder, "2_Dense", 6, 4, activation_function="mine.Tanh")
    assert "the activation mine.Tanh" in refusal()
    dense(folder, "2_Dense", 6, 4, bias=False)
    assert "but its config.json needs {'linear.weight': (4, 6)}" in refusal()
    (weights := folder / "2_Dense/model.safetensors").write_bytes(b"half")
    assert "2_Dense/model.safetensors cannot be read" in refusal()
    weights.rename(weights.with_name("pytorch_model.bin"))
    monkeypatch.setitem(sys.modules, "torch", None)
    assert "is a pickle and not safetensors, needs haizen's torch extra" in refusal()


def test_a_request_chooses_the_prompt_the_length_and_the_scale(tmp_path):
    files = {
        "modules.json": modules("Normalize"),
        "1_Pooling/config.json": {"pooling_mode": "mean"},
        "config_sentence_transformers.json": {"prompts": {"query": "please ", "note": ""}, "truncate_dim": 5},
    }
    predictor = predictor_of(write(encoder(tmp_path / "m"), files))
    assert predictor.description.facts == ModelFacts(512, (), ("mean",), ("query", "note"), 5)
    model, mean = Model(predictor), TOKENS.mean(0)
    assert model(TEXT) == pytest.approx((mean / np.linalg.norm(mean))[:5], abs=1e-5)
    assert model(TEXT, normalize=True) == unit(mean[:5])
    assert model(TEXT, dimensions=3) == unit(mean[:3])
    assert model(TEXT, dimensions="3", normalize="false") == pytest.approx(mean[:3], abs=1e-5)
    assert model(TEXT, prompt_name="query") == model(f"please {TEXT}") != model(TEXT, prompt_name="note")
    for parameters, reason in [
        ({"prompt_name": "passage"}, "no prompt named 'passage'; its prompts are: query, note"),
        ({"prompt_name": ["query"]}, "no prompt named"),
        ({"dimensions": 6}, "dimensions is 6, but the model's vectors have only 5"),
        ({"dimensions": 0}, "dimensions must be a whole number from 1"),
        ({"normalize": "maybe"}, "normalize must be true or false"),
    ]:
        with pytest.raises(BadInput, match=reason):
            model(TEXT, **parameters)
    with pytest.raises(TypeError, match="did you mean 'dimensions'"):
        model(TEXT, dimension=3)


@pytest.mark.slow
def test_every_module_and_prompt_answers_as_in_sentence_transformers(tmp_path):
    torch, transformers = library("torch"), library("transformers")
    theirs = library("sentence_transformers")
    from sentence_transformers.sentence_transformer import modules as kinds

    torch.manual_seed(0)
    words = [*WORDS, "[CLS]", "[SEP]", "[MASK]"]
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    config = transformers.BertConfig(vocab_size=len(words), initializer_range=0.5, **sizes)
    transformers.BertModel(config).save_pretrained(bert := tmp_path / "bert")
    transformers.BertTokenizer(vocab={word: n for n, word in enumerate(words)}).save_pretrained(bert)
    poolings = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")
    activations = [getattr(torch.nn, name)() for name in get_args(Activation)]
    original = theirs.SentenceTransformer(
        modules=[
            kinds.Transformer(str(bert), max_seq_length=16, query_length=7),
            kinds.Pooling(8, poolings, include_prompt=False),
            kinds.Dense(48, 12, bias=False, use_residual=True),
            kinds.Normalize(),
            *(kinds.Dense(12, 12, activation_function=each, use_residual=True) for each in activations),
        ],
        prompts={"query": "please ", "document": "the film was for ", "plain": ""},
        default_prompt_name="document",
        device="cpu",
    )
    original.save(str(folder := tmp_path / "m"), create_model_card=False)
    (folder / "2_Dense/model.safetensors").unlink()
    torch.save(original[2].state_dict(), folder / "2_Dense/pytorch_model.bin")
    model = loaded(folder)
    for text in ("bad", TEXT * 2):
        with warnings.catch_warnings(action="ignore"):  # The longer text is cut as a query.
            query = model(text, prompt_name="query")
        for found, expected in [
            (model(text), original.encode(text)),
            (query, original.encode_query(text)),
            (model(text, prompt_name="plain"), original.encode(text, prompt_name="plain")),
            (
                model(text, dimensions=5, normalize=True),
                original.encode(text, truncate_dim=5, normalize_embeddings=True),
            ),
        ]:
            np.testing.assert_allclose(found, expected, atol=1e-4)
