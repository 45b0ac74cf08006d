"""Small real models, made without PyTorch."""

import json

import numpy as np
import onnx
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

LABELS = ["cat", "dog", "<b>bird</b>", "fish", "frog", "newt", "ant", "bee"]
WORDS = ["[PAD]", "[UNK]", "good", "bad", "film", "the", "café", "to", "was", "for", "please", "i"]


def save_graph(path, text, opsets='"" : 17', **weights):
    model = onnx.parser.parse_model(f"<ir_version: 8, opset_import: [{opsets}]> graph {text}")
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(array, name) for name, array in weights.items()
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path)
    return path


def doubler(path):
    return save_graph(path, "(float[N, 2] x) => (float[N, 2] y) { y = Add(x, x) }")


def counter(path):
    """Counts up to its input, about a million a second, so a request can take as long as a test likes."""
    return save_graph(
        path,
        """(int64 n) => (double total) {
            zero = Constant<value = double {0}>()
            total = Loop(n, "", zero) <body = step (int64 i, bool go, double sum) => (bool on, double more) {
                one = Constant<value = double {1}>()
                on = Identity(go)
                more = Add(sum, one)
            }>
        }""",
    )


def tiny_resnet(folder, size=64):
    random = np.random.default_rng(0)
    weights = {}

    def layer(conv, norm, channels_in, channels_out, kernel):
        shape = (channels_out, channels_in, kernel, kernel)
        weights[f"{conv}.weight"] = random.standard_normal(shape) * np.sqrt(2 / np.prod(shape[1:]))
        for name, value in (("weight", 1), ("bias", 0.1), ("running_mean", 0), ("running_var", 1)):
            weights[f"{norm}.{name}"] = np.full(channels_out, value)

    layer("conv1", "bn1", 3, 16, 7)
    for stage, channels_in, channels in ((1, 16, 16), (2, 16, 32)):
        layer(f"layer{stage}.0.conv1", f"layer{stage}.0.bn1", channels_in, channels, 3)
        layer(f"layer{stage}.0.conv2", f"layer{stage}.0.bn2", channels, channels, 3)
    layer("layer2.0.downsample.0", "layer2.0.downsample.1", 16, 32, 1)
    weights |= {
        "fc.weight": random.standard_normal((len(LABELS), 32)) * 0.1,
        "fc.bias": np.zeros(len(LABELS)),
    }
    folder.mkdir(parents=True)
    save_file(
        {name: array.astype(np.float32) for name, array in weights.items()}, folder / "model.safetensors"
    )
    settings = {"input_size": [3, size, size], "crop_pct": 0.9, "interpolation": "bicubic"}
    config = {"architecture": "resnet10", "num_classes": 8, "label_names": LABELS, "pretrained_cfg": settings}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def tiny_text_classifier(folder):
    """Counts "good" against "bad", as an ONNX folder such as Optimum exports."""
    table = np.random.default_rng(0).standard_normal((len(WORDS), 2)).astype(np.float32) * 0.01
    table[WORDS.index("good")], table[WORDS.index("bad")], table[0] = (0, 1), (1, 0), (50, 0)
    save_graph(
        folder / "model.onnx",
        """(int64[N, L] input_ids, int64[N, L] attention_mask) => (float[N, 2] logits) {
            vectors = Gather(table, input_ids)
            mask = Cast<to = 1>(attention_mask)
            logits = Einsum<equation = "nl,nlc->nc">(mask, vectors)
        }""",
        table=table,
    )
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, "[UNK]"))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.Lowercase(), pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"architectures": ["TinyForSequenceClassification"], "id2label": {"0": "sad", "1": "glad"}}
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 40}))
    return folder


def inverter(path, size="H, W"):
    """An image-to-image graph on the scale of -1 to 1."""
    return save_graph(path, f"(float[N, 3, {size}] x) => (float[N, 3, {size}] y) {{ y = Neg(x) }}")
