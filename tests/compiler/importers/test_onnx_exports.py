"""ONNX as exporters write it: a fixed batch size, and weights in files that are links."""

import os

import numpy as np
import onnx
import onnxruntime
import pytest
from fitting import fitted, refusal
from models import save_graph
from pictures import saved
from PIL import Image
from support import library, message_of, serve

from haizen.artifacts.locate import locate
from haizen.compiler.importers.detect import find_recipe
from haizen.compiler.importers.fixed_batch.freeing import StaysFixed, with_a_free_batch


def run(model, *inputs):
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return session.run(
        None, {spec.name: each for spec, each in zip(session.get_inputs(), inputs, strict=True)}
    )[0]


def test_a_fixed_batch_answers_any_number_of_instances(tmp_path):
    text = """(float[16, 3, 2, 2] x) => (float[16, 3] y) {
        flat = Reshape(x, shape) y = ReduceMean<axes = [2], keepdims = 0>(flat)
    }"""
    save_graph(tmp_path / "m.onnx", text, shape=np.array([16, 3, 4]))
    mixing = save_graph(
        tmp_path / "mix/m.onnx", "(float[16, 2] x) => (float[16, 2] y) { y = Softmax<axis = 0>(x) }"
    )
    (tmp_path / "labels.txt").write_text("red\ngreen\nblue\n")
    (tmp_path / "haizen.yaml").write_text(
        f"endpoints:\n  m: {{source: m.onnx, preprocess: 0-1}}\n  mix: {{source: {mixing}}}\n"
    )
    with serve("--config", tmp_path / "haizen.yaml", env={"HAIZEN_HOME": str(tmp_path / "home")}) as server:
        assert (
            server.answer(saved(Image.new("RGB", (9, 9), "blue"), "PNG"), "/predict/m")[0]["label"] == "blue"
        )
        for count in (1, 35):
            x = np.arange(count * 12.0).reshape(count, 3, 2, 2)
            answer = server.answer(path="/predict/m?signature=graph", json={"instances": x.tolist()})
            assert answer == {"predictions": x.mean((2, 3)).tolist()}
        refused = server.post(path="/predict/mix", json={"instances": [[1, 2]]})
        assert "runs only on 16 rows at once" in message_of(refused, 400)
        assert (
            server.answer(path="/predict/mix", json={"instances": [[0, 0]] * 16})["predictions"][0]
            == [1 / 16] * 2
        )


@pytest.mark.parametrize(
    ("body", "constants"),
    [
        ("m = ReduceMax<axes = [0]>(x) y = Sub(x, m)", {}),
        ("y = Add(x, places)", {"places": np.arange(8, dtype=np.float32).reshape(4, 2)}),
        ("y = MatMul(blend, x)", {"blend": np.eye(4, dtype=np.float32)}),
        (
            "t = Reshape(x, wide) u = Transpose(t) y = Reshape(u, tall)",
            {"wide": np.array([2, 4]), "tall": np.array([4, 2])},
        ),
        ("y = Slice(x, zero, ten)", {"zero": np.array([0]), "ten": np.array([4])}),
        ("s = Shape(x) n = Gather(s, zero) f = Cast<to = 1>(n) y = Div(x, f)", {"zero": np.array([0])}),
    ],
)
def test_a_batch_stays_fixed_if_a_row_depends_on_the_others_or_on_its_place(tmp_path, body, constants):
    path = save_graph(tmp_path / "m.onnx", f"(float[4, 2] x) => (float[4, 2] y) {{ {body} }}", **constants)
    with pytest.raises(StaysFixed, match="it takes exactly 4 rows at once, since"):
        with_a_free_batch(onnx.load(path))


def test_a_batch_of_sixteen_that_is_only_cut_is_not_freed(tmp_path):
    text = "(float[16, 2] x) => (float[16, 2] y) { y = Slice(x, zero, end) }"
    with pytest.raises(StaysFixed):
        with_a_free_batch(
            onnx.load(save_graph(tmp_path / "m.onnx", text, zero=np.array([0]), end=np.array([16])))
        )


def test_a_lookup_by_the_rows_numbers_follows_the_batch(tmp_path):
    """transformers' attention masks are exported so."""
    text = "(float[4, 2] x) => (float[4] y) { y = GatherND(x, places) }"
    places = np.array([[row, 1] for row in range(4)])
    freed, _ = with_a_free_batch(onnx.load(save_graph(tmp_path / "m.onnx", text, places=places)))
    assert run(freed, np.arange(10, dtype=np.float32).reshape(5, 2)).tolist() == [1, 3, 5, 7, 9]
    with pytest.raises(StaysFixed):
        with_a_free_batch(onnx.load(save_graph(tmp_path / "m.onnx", text, places=places[::-1])))


def test_a_task_is_told_why_the_batch_stays_fixed(tmp_path):
    text = """(float[4, 3, 8, 8] x) => (float[4, 3] y) {
        m = ReduceMean<axes = [2, 3], keepdims = 0>(x) y = Softmax<axis = 0>(m)
    }"""
    cause = refusal(save_graph(tmp_path / "m.onnx", text), task="classify-image", preprocess="0-1")
    assert "since Softmax works across rows; export it with a free batch axis" in cause


@pytest.mark.filterwarnings("ignore")
def test_the_sizes_that_an_exporter_writes_into_a_graph_follow_the_batch(tmp_path):
    torch = library("torch")

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.token = torch.nn.Parameter(torch.randn(1, 1, 4))
            self.attention = torch.nn.MultiheadAttention(4, 2, batch_first=True)
            self.recurrent = torch.nn.LSTM(4, 4, batch_first=True)

        def forward(self, x):
            x = torch.nn.functional.interpolate(x, size=(4, 3)).view(4, 3, 4)
            x = torch.cat([self.token.expand(4, -1, -1), x], 1)
            return self.recurrent(self.attention(x, x, x)[0])[0].reshape(4, -1)

    net, x = Net().eval(), torch.randn(12, 1, 2, 2)
    torch.onnx.export(net, (x[:4],), tmp_path / "m.onnx", dynamo=False)
    freed, _ = with_a_free_batch(onnx.load(tmp_path / "m.onnx"))
    expected = torch.cat([net(part) for part in x.split(4)]).detach().numpy()
    for count in (1, 11):
        np.testing.assert_allclose(run(freed, x[:count].numpy()), expected[:count], atol=1e-5)


def as_in_the_hubs_cache(root):
    text = "(float[N, 1] x) => (float[N, 2] y) { y = MatMul(x, w) }"
    graph = save_graph(root / "blobs/aa", text, w=np.float32([[2, 3]]))
    onnx.save(
        onnx.load(graph), graph, save_as_external_data=True, location="model.onnx_data", size_threshold=0
    )
    (root / "blobs/model.onnx_data").rename(root / "blobs/bb")
    (folder := root / "snapshots/main").mkdir(parents=True)
    (folder / "model.onnx").symlink_to("../../blobs/aa")
    (folder / "model.onnx_data").symlink_to("../../blobs/bb")
    return folder


def test_weights_may_be_links(tmp_path):
    folder = as_in_the_hubs_cache(tmp_path)
    os.link(tmp_path / "blobs/bb", tmp_path / "a-hard-link")
    for source in (folder, folder / "model.onnx"):
        assert run(find_recipe(locate(str(source))).convert([]).graph, np.float32([[2]])).tolist() == [[4, 6]]
    assert fitted(folder).model.graph.outputs[0].shape == (None, 2)
    (tmp_path / "blobs/bb").write_bytes(b"cut")
    assert "'model.onnx_data' ends before the weights of 'w'" in refusal(folder)


def test_weights_may_lie_in_the_store_that_the_hubs_repositories_share(tmp_path):
    folder = as_in_the_hubs_cache(repository := tmp_path / "models--owner--name")
    for name in ("aa", "bb"):
        (tmp_path / "blobs" / name).mkdir(parents=True)
        (repository / "blobs" / name).rename(tmp_path / "blobs" / name / "hash")
        (repository / "blobs" / name).symlink_to(f"../../blobs/{name}/hash")
    assert "a link that leads out" in refusal(folder)
    (tmp_path / "blobs/.huggingface-shared-blobs").write_text("1")
    assert run(find_recipe(locate(str(folder))).convert([]).graph, np.float32([[2]])).tolist() == [[4, 6]]


def test_a_graph_reads_no_other_file_of_the_machine(tmp_path):
    folder, secret = as_in_the_hubs_cache(tmp_path), tmp_path / "secret"
    secret.write_bytes(bytes(8))
    (folder / "model.onnx_data").unlink()
    (folder / "model.onnx_data").symlink_to(secret)
    (folder / "up").symlink_to(tmp_path)
    assert "a link that leads out of the graph's folder" in refusal(folder / "model.onnx")
    model = onnx.load(folder / "model.onnx", load_external_data=False)
    # The tensor of a Constant may be external too.
    model.graph.node.insert(
        0, onnx.helper.make_node("Constant", [], ["w"], value=model.graph.initializer.pop())
    )
    for location, cause in (
        (str(secret), "outside"),
        ("../../secret", "outside"),
        ("up/secret", "leads out"),
    ):
        model.graph.node[0].attribute[0].t.external_data[0].value = location
        (tmp_path / "blobs/aa").write_bytes(model.SerializeToString())
        assert cause in refusal(folder / "model.onnx")
