"""Make a transformer's graphs for the tuned peer, and its library's own answers.

Arguments: the task, the model, and a folder whose inputs.json lists the samples and the unseen inputs.
"""

import collections
import json
import sys
from pathlib import Path

from haizen.host import cpu
from haizen.host.quiet import disable_telemetry

disable_telemetry()

import nncf  # noqa: E402
import numpy as np  # noqa: E402
import onnx  # noqa: E402
import openvino  # noqa: E402
import torch  # noqa: E402
import transformers  # noqa: E402
from onnxruntime import quantization  # noqa: E402
from onnxruntime.transformers import optimizer  # noqa: E402
from onnxruntime.transformers.fusion_options import FusionOptions  # noqa: E402
from PIL import Image  # noqa: E402

TASK, MODEL, OUT = sys.argv[1], sys.argv[2], Path(sys.argv[3])
IS_TEXT = TASK != "classify-image"
_FUSED = {"MultiHeadAttention": "-unpadded", "Attention": ""}
_CLASSES = {"embed": transformers.AutoModel, "classify-image": transformers.AutoModelForImageClassification}


class Positional(torch.nn.Module):
    def __init__(self, model: torch.nn.Module, names: list[str]) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *tensors: torch.Tensor) -> torch.Tensor:
        return self.model(**dict(zip(self.names, tensors, strict=True)))[0]


def divided_attention(module, query, key, value, mask, **_) -> tuple[torch.Tensor, None]:
    """ONNX Runtime's optimiser fuses attention that has no mask only if it scales by a division."""
    scores = query @ key.transpose(2, 3) / int(query.size(-1)) ** 0.5
    return (scores.softmax(-1) @ value).transpose(1, 2).contiguous(), None


def export(model: torch.nn.Module, example: dict[str, torch.Tensor]) -> None:
    axes = {name: {0: "batch", 1: "tokens"} if IS_TEXT else {0: "batch"} for name in example}
    torch.onnx.export(
        Positional(model, list(example)).eval(),
        tuple(example.values()),
        OUT / "export.onnx",
        input_names=list(example),
        output_names=["last_hidden_state" if TASK == "embed" else "logits"],
        dynamic_axes=axes,
        opset_version=17,
        dynamo=False,
    )
    plain = openvino.Core().read_model(OUT / "export.onnx")
    openvino.save_model(plain, OUT / "float32.xml", compress_to_fp16=False)


def fuse(config: transformers.PretrainedConfig, attention: str, path: Path) -> None:
    kind = "bert" if IS_TEXT else "vit"
    options = FusionOptions(kind)
    options.use_multi_head_attention = attention == "MultiHeadAttention"
    if IS_TEXT:
        options.use_raw_attention_mask(False)  # Texts are padded on the right, so their lengths are enough.
    heads, width, layers = config.num_attention_heads, config.hidden_size, config.num_hidden_layers
    fused = optimizer.optimize_model(str(OUT / "export.onnx"), kind, heads, width, options, opt_level=0)
    counts = collections.Counter(node.op_type for node in fused.nodes())
    if [counts[attention], counts["BiasGelu"], counts["SkipLayerNormalization"]] != [
        layers,
        layers,
        2 * layers,
    ]:
        raise RuntimeError(f"ONNX Runtime did not fuse all {layers} layers of {MODEL}: {dict(counts)}")
    for node in fused.get_nodes_by_op_type("MultiHeadAttention"):
        del node.input[4:]  # With no mask it runs flash attention, so this graph is for unpadded runs.
    fused.save_model_to_file(str(path))


def quantize(samples: list[dict[str, np.ndarray]]) -> None:
    for variant in _FUSED.values():
        quantization.quantize_dynamic(
            OUT / f"float32{variant}.onnx",
            OUT / f"int8{variant}.onnx",
            op_types_to_quantize=["MatMul", "Attention"],
            per_channel=True,
            reduce_range=cpu.int8_sums_saturate(),
            extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT},
        )
    plain = openvino.Core().read_model(OUT / "float32.xml")
    kind = nncf.ModelType.TRANSFORMER
    quantized = nncf.quantize(plain, nncf.Dataset(samples), model_type=kind, subset_size=len(samples))
    openvino.save_model(quantized, OUT / "int8.xml", compress_to_fp16=False)


def main() -> None:
    inputs = json.loads((OUT / "inputs.json").read_text())
    kind = _CLASSES.get(TASK, transformers.AutoModelForSequenceClassification)
    transformers.AttentionInterface.register("divided", divided_attention)
    model = kind.from_pretrained(MODEL, attn_implementation="eager" if IS_TEXT else "divided").eval()
    about = {"task": TASK, "labels": list(model.config.id2label.values())}
    if TASK == "embed":
        from sentence_transformers import SentenceTransformer

        library = SentenceTransformer(MODEL, device="cpu")
    if IS_TEXT:
        tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
        tokenizer.backend_tokenizer.save(str(OUT / "tokenizer.json"))
        names = ["input_ids", "attention_mask", "token_type_ids"][
            : 2 + hasattr(model.config, "type_vocab_size")
        ]
        longest = library.max_seq_length if TASK == "embed" else model.config.max_position_embeddings
        about |= {"inputs": names, "longest": longest}
    else:
        processor = transformers.AutoImageProcessor.from_pretrained(MODEL)

    def tensors(some: list) -> dict[str, torch.Tensor]:
        if not IS_TEXT:
            return dict(processor([Image.open(each).convert("RGB") for each in some], return_tensors="pt"))
        found = tokenizer(some, padding=True, truncation=True, max_length=longest, return_tensors="pt")
        return {name: found[name] for name in names}

    def reference(request: list) -> list:
        if TASK == "embed":
            return library.encode(request, batch_size=1).tolist()
        with torch.inference_mode():
            logits = torch.cat([model(**tensors([each])).logits for each in request])
        return (logits[:, 0].sigmoid() if TASK == "rerank" else logits[0].softmax(0)).tolist()

    # Each step is kept, so that an interrupted preparation goes on where it stopped.
    (OUT / "about.json").write_text(json.dumps(about))
    if not (OUT / "float32.onnx").exists():
        export(model, tensors(next(iter(inputs["unseen"].values()))[0][:1] * 2))
        for attention, variant in _FUSED.items():
            fuse(model.config, attention, OUT / f"float32{variant}.onnx")
    if inputs["samples"] and not (OUT / "int8.xml").exists():
        quantize([{name: x.numpy() for name, x in tensors([each]).items()} for each in inputs["samples"]])
    model.set_attn_implementation("sdpa")  # The reference is the library's own default.
    answers = {name: list(map(reference, requests)) for name, requests in inputs["unseen"].items()}
    (OUT / "reference.json").write_text(json.dumps(answers))


main()
