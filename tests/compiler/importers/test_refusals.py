"""A model that cannot be served is refused from its config, before its weights are downloaded."""

import json
from dataclasses import replace

import pytest
from mock_hub import mock_hub
from support import haizen, library, predictions, serve
from tiny_hub_models import tiny_tokenizer, without_pytorch

from haizen.app.inspection.sources import inspect_source
from haizen.artifacts.locate import locate
from haizen.compiler.importers.selection import select
from haizen.compiler.prepare import prepare
from haizen.core.errors import SetupError
from haizen.core.model_spec import ModelSpec

WEIGHTS = {"model.safetensors": b"w" * 5000, "pytorch_model.bin": b"p" * 5000}
PICTURES = {"preprocessor_config.json": {"size": 224}}
CLIP_PROCESSOR = {"image_processor_type": "CLIPImageProcessor"}
SOUND = {"preprocessor_config.json": {"sampling_rate": 16000}}
GRAPHS = {"onnx/model_int8.onnx": b"i", "onnx/model_q4.onnx": b"q"}
MODULES = [
    {"idx": n, "path": path, "type": f"sentence_transformers.models.{kind}"}
    for n, (path, kind) in enumerate([("", "Transformer"), ("1_LSTM", "LSTM"), ("2_Pooling", "Pooling")])
]


def model(name, kind="x", **config):
    return {
        "config.json": {"architectures": [name], "model_type": kind, **config},
        "vocab.txt": b"a",
        **WEIGHTS,
    }


GPT2 = model("GPT2LMHeadModel", "gpt2")
REFUSED = {
    "whisper": (
        model("WhisperForConditionalGeneration", "whisper", num_mel_bins=80) | SOUND,
        ["a speech-to-text model (WhisperFor", '"automatic-speech-recognition", "me/whisper"', "ffmpeg"],
    ),
    "wav2vec2": (model("Wav2Vec2ForCTC") | SOUND, ["a speech-to-text model", "return run(audio)"]),
    "keywords": (model("Wav2Vec2ForSequenceClassification") | SOUND, ["an audio classifier"]),
    "gpt2": (GPT2, ["a text generator", "--task tensors", '"text-generation", "me/gpt2"']),
    "smollm2": (
        model("LlamaForCausalLM")
        | {"tokenizer_config.json": {"chat_template": "x"}, "onnx/model.onnx": b"o"},
        ["a chat model", '"role": "user"'],
    ),
    "t5": (model("T5ForConditionalGeneration", is_encoder_decoder=True), ["AutoModelForSeq2SeqLM"]),
    "bart": (model("BartForConditionalGeneration", is_encoder_decoder=True), ["a text-to-text generator"]),
    "trocr": (model("VisionEncoderDecoderModel", "vision-encoder-decoder") | PICTURES, ["about a picture"]),
    "align": (model("AlignModel", "align", vision_config={}) | PICTURES, ["zero-shot-image-classification"]),
    "diffusion": (
        {"model_index.json": {"_class_name": "FluxPipeline"}, "vae/model.onnx": b"v"},
        ["a diffusers pipeline ('FluxPipeline')", "DiffusionPipeline.from_pretrained"],
    ),
    "gguf": ({"m-F16.gguf": b"GGUF", "m-Q4_K_M.gguf": b"GGUF"}, ['"me/gguf", filename="m-Q4_K_M.gguf"']),
    "adapter": (
        {
            "adapter_config.json": {"base_model_name_or_path": "me/bert", "task_type": "SEQ_CLS"},
            "adapter_model.safetensors": b"a",
            "optimizer.pt": b"o",
        },
        ["a PEFT adapter for me/bert", "AutoPeftModelForSequenceClassification", "merge_and_unload()"],
    ),
    "remote": (
        model("OwnBertModel", "bert", auto_map={"AutoModel": "own.OwnBertModel"}),
        ["which haizen never runs", "read that code", "trust_remote_code=True"],
    ),
    "quantised": (
        model("BertForSequenceClassification", "bert", quantization_config={"quant_method": "gptq"}),
        ["quantised by 'gptq'", "--samples", '"text-classification"'],
    ),
    "lstm": (
        model("BertModel", "bert") | {"modules.json": MODULES},
        ["LSTM", "--task tensors", 'SentenceTransformer("me/lstm")'],
    ),
    "graphs": (GRAPHS, ["several model files", "hf download me/graphs --include 'onnx/model_q4.onnx*'"]),
    "exported": ({"config.json": GPT2["config.json"], "onnx/model.onnx": b"o"}, ["exported from"]),
}


@pytest.fixture
def hub(tmp_path):
    with mock_hub(tmp_path) as hub:
        hub.repositories = {f"me/{name}": files for name, (files, _) in REFUSED.items()}
        yield hub


def refusal(function, source, **settings):
    with pytest.raises(SetupError) as raised:
        function(ModelSpec(source=source, **settings).order("m"))
    return str(raised.value)


def only_configs(hub):
    return all(name.endswith((".json", ".txt")) for name in hub.fetched)


@pytest.mark.parametrize("name", REFUSED)
def test_the_compiler_and_inspect_refuse_alike_and_fetch_no_weights(hub, name):
    told = refusal(prepare, f"hf:me/{name}")
    assert [words for words in REFUSED[name][1] if words not in told] == [], told
    assert refusal(inspect_source, f"hf:me/{name}") == told
    assert only_configs(hub)
    compile(told.partition(":\n\n")[2], "model.py", "exec")


@pytest.mark.parametrize(
    ("name", "task", "words"),
    [
        ("whisper", "tensors", "a speech-to-text model"),
        ("whisper", "embed", "a speech-to-text model"),
        ("gpt2", "classify-text", "cannot do the task classify-text"),
        ("gpt2", "detect", "cannot do the task detect, because it takes text"),
    ],
)
def test_a_task_that_cannot_work_is_refused_as_early(hub, name, task, words):
    assert words in refusal(prepare, f"hf:me/{name}", task=task)
    assert only_configs(hub)


def selected(hub, files, **settings):
    hub.repositories[name := f"me/m{len(hub.repositories)}"] = files
    selection = select(replace(locate(f"hf:{name}"), spec=ModelSpec(**settings)))
    assert only_configs(hub)
    return selection.importer, selection.model


def test_only_the_weights_that_will_be_read_are_selected(hub):
    library("transformers")
    shards = {"model-00001-of-00001.safetensors": b"s", "model.safetensors.index.json": {}}
    assert selected(hub, GPT2 | shards, task="tensors") == ("transformers", ["model.safetensors"])
    clip = model("CLIPModel", "clip", vision_config={}) | {"preprocessor_config.json": CLIP_PROCESSOR}
    assert (
        selected(hub, clip)[0] == "transformers"
    )  # It is not refused, since a task takes its picture tower.
    # An encoder with no task is still served as bare tensors, and so is any lone graph but a generator's.
    assert selected(hub, model("ElectraModel")) == ("transformers", ["model.safetensors"])
    assert selected(hub, SOUND | {"model.onnx": b"o"}) == ("onnx", ["model.onnx"])
    assert selected(hub, REFUSED["exported"][0], task="tensors") == ("onnx", ["onnx/model.onnx"])
    # An export stands in for weights that need the repository's code, unless transformers has the class.
    assert selected(hub, REFUSED["remote"][0] | {"model.onnx": b"o"}) == ("onnx", ["model.onnx"])
    assert selected(hub, model("FalconModel", auto_map={"AutoModel": "own.F"}))[0] == "transformers"


def test_a_base_install_says_what_a_model_is_before_it_asks_for_the_extra(hub, tmp_path):
    hub.repositories["me/detr"] = model("DetrForObjectDetection", "detr") | PICTURES
    env = without_pytorch(tmp_path)
    whisper, detr = (
        haizen("compile", f"hf:me/{name}", env=env, cwd=tmp_path) for name in ("whisper", "detr")
    )
    assert (whisper.returncode, detr.returncode) == (1, 1)
    assert "a speech-to-text model" in whisper.stderr and "\ndef predict(audio: bytes):\n" in whisper.stderr
    assert "needs haizen's torch extra" in detr.stderr
    found = json.loads(haizen("inspect", "hf:me/detr", "--json", env=env).stdout)
    assert (found["task"], found["extra"], found["is_extra_installed"]) == ("detect", "torch", False)
    assert only_configs(hub)


def test_a_deploy_is_refused_in_the_same_words(hub):
    with serve(until="/health/live") as server:
        deployed = haizen("deploy", "m=hf:me/gpt2", "--server", server.url)
    assert deployed.returncode == 1
    assert refusal(prepare, "hf:me/gpt2") in deployed.stderr
    assert only_configs(hub)


def test_the_model_py_of_a_refusal_serves_the_model(tmp_path):
    transformers = library("transformers")
    (tokenizer := tiny_tokenizer("bert")).save_pretrained(folder := tmp_path / "gpt2")
    config = transformers.GPT2Config(vocab_size=len(tokenizer), n_embd=8, n_layer=1, n_head=1)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    (tmp_path / "model.py").write_text(refusal(prepare, str(folder)).partition(":\n\n")[2])
    (tmp_path / "start.txt").write_text("the")
    (answer,) = predictions(tmp_path / "model.py", tmp_path / "start.txt")
    assert answer.startswith("the") and len(answer) > 3
