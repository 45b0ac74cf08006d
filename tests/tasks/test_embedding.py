"""Embeddings: what the flags say of a model, and what its modules and a request do to a vector."""

import json

import numpy as np
import pytest
from models import WORDS, save_graph, tiny_text_classifier

from haizen.compiler import prepare
from haizen.core.errors import SetupError
from haizen.core.model_spec import CompileOrder, ModelSpec
from haizen.core.predictor import PREDICTORS
from haizen.runtime.python.load import Model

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
