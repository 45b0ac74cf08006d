"""The hand-tuned peer's models. Each turns a batch of request bodies into answers, on one thread."""

import io
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path

import common
import numpy as np
import orjson
from PIL import Image

os.environ["TOKENIZERS_PARALLELISM"] = "false"  # Every core has a worker already.


def load_engine(path: Path, shape: list[int] | None = None) -> Callable[[dict], np.ndarray]:
    """An .onnx file runs on ONNX Runtime, and an .xml file on OpenVINO, which gains from a fixed shape."""
    if path.suffix == ".onnx":
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        names = [each.name for each in session.get_inputs()]
        return lambda inputs: session.run(None, {name: inputs[name] for name in names})[0]
    import openvino

    model = openvino.Core().read_model(path)
    if shape:
        model.reshape(shape)
    request = common.compile_openvino(model, 1).create_infer_request()
    return lambda inputs: request.infer(inputs, share_inputs=True, share_outputs=True)[0]


def sorted_runs(lengths: list[int], tokens: int, may_pad: bool) -> Iterator[list[int]]:
    """Groups the texts' indices by length, into runs of at most `tokens` with their padding."""
    run: list[int] = []
    for index in sorted(range(len(lengths)), key=lengths.__getitem__):
        is_full = (len(run) + 1) * lengths[index] > tokens
        if run and (is_full or not (may_pad or lengths[index] == lengths[run[0]])):
            yield run
            run = []
        run.append(index)
    yield run


def ranked(logits: np.ndarray, labels: list[str]) -> list[dict]:
    scores = np.exp(logits - logits.max())
    scores /= scores.sum()
    best = np.argsort(-scores)[:5].tolist()
    return [{"label": labels[index], "index": index, "score": float(scores[index])} for index in best]


class Texts:
    def __init__(self, graph: Path, batch: int, tokens: int) -> None:
        import tokenizers

        self.about = json.loads(graph.with_name("about.json").read_text())
        self.tokenizer = tokenizers.Tokenizer.from_file(str(graph.with_name("tokenizer.json")))
        self.tokenizer.no_padding()
        self.tokenizer.enable_truncation(self.about["longest"])
        self.engine, self.tokens, self.may_pad = load_engine(graph), tokens, "unpadded" not in graph.name

    def pool(self, output: np.ndarray, mask: np.ndarray) -> np.ndarray:
        return output.copy()

    def outputs(self, texts: list) -> list[np.ndarray]:
        encodings = self.tokenizer.encode_batch_fast(texts)
        lengths, found = [len(each) for each in encodings], {}
        for run in sorted_runs(lengths, self.tokens, self.may_pad):
            ids, mask, types = arrays = np.zeros((3, len(run), lengths[run[-1]]), np.int64)
            for row, index in enumerate(run):
                ids[row, : lengths[index]], mask[row, : lengths[index]] = encodings[index].ids, 1
                types[row, : lengths[index]] = encodings[index].type_ids
            output = self.engine(dict(zip(self.about["inputs"], arrays, strict=False)))
            found.update(zip(run, self.pool(output, mask), strict=True))
        return [found[index] for index in range(len(texts))]

    def outputs_by_request(self, requests: list[list]) -> list[list[np.ndarray]]:
        outputs = iter(self.outputs([text for texts in requests for text in texts]))
        return [[next(outputs) for _ in texts] for texts in requests]


class Embed(Texts):
    """Speaks OpenAI's format."""

    def pool(self, output: np.ndarray, mask: np.ndarray) -> np.ndarray:
        sums = (mask[:, None].astype(np.float32) @ output)[:, 0]
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)

    def __call__(self, bodies: list[bytes]) -> list:
        return [
            {"data": [{"index": index, "embedding": vector} for index, vector in enumerate(vectors)]}
            for vectors in self.outputs_by_request([orjson.loads(body)["input"] for body in bodies])
        ]


class ClassifyText(Texts):
    def __call__(self, bodies: list[bytes]) -> list:
        return [ranked(each, self.about["labels"]) for each in self.outputs([b.decode() for b in bodies])]


class Rerank(Texts):
    def __call__(self, bodies: list[bytes]) -> list:
        pairs = [[(each["query"], text) for text in each["documents"]] for each in map(orjson.loads, bodies)]
        answers = []
        for logits in self.outputs_by_request(pairs):
            scores = 1 / (1 + np.exp(-np.concatenate(logits)))
            answers.append([{"index": i, "score": float(scores[i])} for i in np.argsort(-scores).tolist()])
        return answers


class ClassifyPhoto:
    """ViT's pre-processing: squeezed to 224 pixels, and scaled from -1 to 1."""

    def __init__(self, graph: Path, batch: int, tokens: int) -> None:
        self.labels = json.loads(graph.with_name("about.json").read_text())["labels"]
        self.pixels = np.zeros((batch, 3, 224, 224), np.float32)
        self.engine = load_engine(graph, [1, 3, 224, 224] if batch == 1 else None)

    def __call__(self, bodies: list[bytes]) -> list:
        for row, body in enumerate(bodies):
            photo = Image.open(io.BytesIO(body)).convert("RGB").resize((224, 224), Image.Resampling.BILINEAR)
            self.pixels[row] = np.asarray(photo).transpose(2, 0, 1) * np.float32(2 / 255) - 1
        logits = self.engine({"pixel_values": self.pixels[: len(bodies)]})
        return [ranked(each, self.labels) for each in logits]


def load(graph: str, batch: int, tokens: int) -> Callable[[list[bytes]], list]:
    task = json.loads(Path(graph).with_name("about.json").read_text())["task"]
    tasks = {"embed": Embed, "classify-text": ClassifyText, "rerank": Rerank, "classify-image": ClassifyPhoto}
    return tasks[task](Path(graph), batch, tokens)
