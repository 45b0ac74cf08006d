"""A transformer's rewritten graph, against the graph that it came from."""

import json
from collections import Counter

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from tiny_hub_models import tiny_image_model, tiny_text_model

from haizen.artifacts.locate import locate
from haizen.compiler.importers.encoders.architecture import read_architecture
from haizen.compiler.importers.encoders.checkpoint import Checkpoint
from haizen.compiler.importers.encoders.text import padded_graph
from haizen.compiler.importers.encoders.vision import image_graph
from haizen.compiler.independence.onnx_graph import OnnxGraph
from haizen.compiler.independence.rules import check_rows_stay_apart
from haizen.compiler.rewrites.transformer.rewriting import rewritten
from haizen.runtime.engines.base import installed_engines
from haizen.tasks.common.graph_outputs import keep_only
from haizen.tasks.fill_mask.config import MASK_INPUT
from haizen.tasks.fill_mask.head import score_only_the_mask

pytestmark = pytest.mark.slow


def opened(folder):
    architecture = read_architecture(json.loads((folder / "config.json").read_text()))
    return architecture, Checkpoint(locate(str(folder)), architecture.family.prefix)


def texts(lengths=(21, 1, 12, 5), pad=0):
    mask = (np.arange(max(lengths)) < np.array(lengths)[:, None]).astype(np.int64)
    ids = np.random.default_rng(0).integers(6, 50, mask.shape)
    return {"input_ids": np.where(mask, ids, pad), "attention_mask": mask}


def rewrite(model, folder, feeds, **options):
    """Saves both graphs, and returns the new one."""
    onnx.save(model, folder / "graph.onnx", save_as_external_data=True, location="weights.bin")
    found = rewritten(folder / "graph.onnx", feeds, "input_ids" in feeds, **options)
    if found:
        (folder / "new.onnx").write_bytes(found.model.SerializeToString())
    return found and found.model


def run(path, feeds, engine="onnxruntime", precision="float32"):
    session = installed_engines()[engine].load(path, precision, threads=1, streams=1, shapes=None)
    return session.run(feeds)


def check_texts(folder, feeds, engines=("onnxruntime",)):
    """Each text of a mixed run must get what it gets alone from the original."""
    for engine in engines:
        together = run(folder / "new.onnx", feeds, engine)
        for row, length in enumerate(feeds["attention_mask"].sum(axis=1)):
            alone = {name: array[[row], :length] for name, array in feeds.items()}
            for name, (expected,) in run(folder / "graph.onnx", alone, precision="reference").items():
                found = together[name][row, : len(expected)]
                np.testing.assert_allclose(found, expected, atol=1e-4, strict=True)


def rows_multiplied(model, folder, feeds):
    """Counts the products with a matrix of weights by how many vectors each is given."""
    weights = {each.name for each in model.graph.initializer if len(each.dims) == 2}
    sources = [
        node.input[0] for node in model.graph.node if node.op_type == "MatMul" and node.input[1] in weights
    ]
    del model.graph.output[:]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in set(sources))
    (folder / "probe.onnx").write_bytes(model.SerializeToString())
    found = run(folder / "probe.onnx", feeds, precision="reference")
    return Counter(found[name][..., 0].size for name in sources)


@pytest.mark.parametrize(
    ("family", "head", "on_all_tokens"),
    [
        ("bert", "", 12),
        ("mpnet", "", 12),
        ("roberta", "cls", 6),
        ("mpnet", "cls", 6),
        ("distilbert", "SequenceClassification", 6),
        ("mpnet", "SequenceClassification", 6),
        ("roberta", "TokenClassification", 13),
        ("bert", "QuestionAnswering", 13),
        ("bert", "MaskedLM", 6),
        ("mpnet", "MaskedLM", 6),
    ],
)
def test_texts_are_packed_and_only_what_is_read_is_computed(tmp_path, family, head, on_all_tokens):
    architecture, weights = opened(tiny_text_model(tmp_path, family, head.replace("cls", ""), max_tokens=24))
    feeds = texts(pad=architecture.settings.pad_token_id)
    model = padded_graph(architecture, weights, list(feeds), 1 if head in ("", "cls") else None)
    if head == "cls":
        keep_only(model.graph, "last_hidden_state", is_first_token=True)
    if head == "MaskedLM":
        score_only_the_mask(model.graph, "logits")
        feeds[MASK_INPUT] = np.eye(21, dtype=np.float32)[[20, 0, 3, 2]]
    new = rewrite(model, tmp_path, feeds, marks=MASK_INPUT)
    check_texts(
        tmp_path, feeds, installed_engines().keys() - {"cuda"} if family == "mpnet" else ["onnxruntime"]
    )
    # Each product is of the 39 real tokens, or of one token for each of the 4 texts.
    counts = rows_multiplied(new, tmp_path, feeds)
    assert (counts.pop(39), counts.keys() - {4}) == (on_all_tokens, set())


def test_a_nan_stays_in_its_own_text(tmp_path):
    model, feeds = padded_graph(*opened(tiny_text_model(tmp_path)), list(texts()), 1), texts()
    table = next(each for each in model.graph.initializer if "word_embeddings" in each.name)
    values = numpy_helper.to_array(table).copy()
    feeds["input_ids"][2, 0] = 5
    values[5] = np.nan
    table.CopyFrom(numpy_helper.from_array(values, table.name))
    rewrite(model, tmp_path, feeds)
    states = run(tmp_path / "new.onnx", feeds)["last_hidden_state"]
    assert np.isfinite(states).all(axis=(1, 2)).tolist() == [True, True, False, True]


@pytest.mark.parametrize(
    ("family", "head", "output", "on_all_tokens"),
    [
        ("vit", "ImageClassification", "logits", 6),
        ("vit", "", "pooler_output", 6),
        ("dinov2", "", "pooler_output", 6),
        ("dinov2", "ImageClassification", "logits", 12),
    ],
)
def test_pictures(tmp_path, family, head, output, on_all_tokens):
    model = image_graph(*opened(tiny_image_model(tmp_path, family, head)), (32, 32))
    keep_only(model.graph, output, is_first_token=False)
    feeds = {"pixel_values": np.random.default_rng(0).standard_normal((3, 3, 32, 32), np.float32)}
    new, expected = rewrite(model, tmp_path, feeds), run(tmp_path / "graph.onnx", feeds)[output]
    for engine in installed_engines().keys() - {"cuda"}:
        np.testing.assert_allclose(run(tmp_path / "new.onnx", feeds, engine)[output], expected, atol=1e-4)
    check_rows_stay_apart(OnnxGraph(tmp_path / "new.onnx"), [feeds])  # An int8 build is traced too.
    assert rows_multiplied(new, tmp_path, feeds)[3 * 17] == on_all_tokens


_EXPORT = """
<ir_version: 6, opset_import: ["": 11]>
export (int64[rows, tokens] input_ids, int64[rows, tokens] attention_mask) => (float[rows, tokens, 8] out)
<int64[4] split = {{0, 0, 2, 4}}, int64[3] join = {{0, 0, 8}}, float two = {{2}}, float low = {{-1e30}},
 int64 zero = {{0}}>
{{
    x = Gather(table, input_ids)
    q0 = MatMul(x, wq)  q1 = Reshape(q0, split)  q2 = Transpose<perm = [0, 2, 1, 3]>(q1)  q = Div(q2, two)
    k0 = MatMul(x, wk)  k1 = Reshape(k0, split)  k2 = Transpose<perm = [0, 2, 1, 3]>(k1)
    k = Transpose<perm = [0, 1, 3, 2]>(k2)
    v0 = MatMul(x, wv)  v1 = Reshape(v0, split)  v = Transpose<perm = [0, 2, 1, 3]>(v1)
    scores = MatMul(q, k)
    is_padding = Equal(attention_mask, zero)  keys = Unsqueeze<axes = [1, 2]>(is_padding)
    size = Shape(scores)  hidden = Expand(keys, size)  masked = Where(hidden, {fill}, scores)
    shares = Softmax<axis = 3>(masked)
    y0 = MatMul(shares, v)  y1 = Transpose<perm = {order}>(y0)  y = Reshape(y1, join)
    mixed = MatMul(y, wo)  out = Add(mixed, x)
}}"""


def exported(text):
    model, random = onnx.parser.parse_model(text), np.random.default_rng(0)
    for name, rows in {"table": 50, "wq": 8, "wk": 8, "wv": 8, "wo": 8}.items():
        model.graph.initializer.append(
            numpy_helper.from_array(random.random((rows, 8), np.float32) - 0.5, name)
        )
    return model


@pytest.mark.parametrize(
    ("fill", "order", "is_attention"),
    [("low", [0, 2, 1, 3], True), ("two", [0, 2, 1, 3], False), ("low", [0, 2, 3, 1], False)],
)
def test_an_old_export_is_fused_only_if_it_has_the_usual_attention(tmp_path, fill, order, is_attention):
    new = rewrite(exported(_EXPORT.format(fill=fill, order=order)), tmp_path, texts())
    assert ("Softmax" not in {node.op_type for node in new.graph.node}) == is_attention
    # The other two read their padding, so only rows without any can be compared.
    check_texts(tmp_path, texts() if is_attention else texts((9, 9)))
    assert rows_multiplied(new, tmp_path, texts()) == {39: 4}


@pytest.mark.parametrize("widened", ["Identity(mask)", "Expand(mask, all)"])
def test_a_graph_that_pools_under_its_mask_reads_no_padding(tmp_path, widened):
    pooling = f"""
        states = Add(mixed, x)  all = Shape(states)
        column = Unsqueeze<axes = [2]>(attention_mask)  mask = Cast<to = 1>(column)  wide = {widened}
        kept = Mul(states, wide)  out = ReduceSum<axes = [1]>(kept)"""
    text = _EXPORT.format(fill="low", order=[0, 2, 1, 3]).replace("[rows, tokens, 8] out", "[rows, 1, 8] out")
    new = rewrite(exported(text.replace("out = Add(mixed, x)", pooling)), tmp_path, texts())
    check_texts(tmp_path, texts())
    assert rows_multiplied(new, tmp_path, texts()) == {39: 4}
