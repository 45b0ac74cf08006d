"""What a hub model is for, by its config files, and a model.py that serves it through its own library.

Nothing here decides whether a model is served: the tasks do that, and `refusals` uses this for its words.
"""

import json
import re
from dataclasses import dataclass
from textwrap import dedent
from typing import Any, Literal

from haizen.artifacts.files import ModelFiles
from haizen.core.errors import CODE_BLOCK
from haizen.tasks.common.images.image_config import describes_images
from haizen.tasks.common.text.tokenizer_config import has_a_tokenizer
from haizen.tasks.config_files import read_config

Takes = Literal["audio", "image", "image and text", "text"]

_WRITES_TEXT = re.compile(
    r".*(ForCausalLM|ForConditionalGeneration|(?<!With)LMHeadModel|MTModel|DecoderModel)"
)
_PIPELINES = {
    "ForSequenceClassification": "text-classification",
    "ForTokenClassification": "token-classification",
    "ForMaskedLM": "fill-mask",
    "ForImageClassification": "image-classification",
    "ForObjectDetection": "object-detection",
}
_IMAGE = "from PIL import Image\n"


@dataclass(frozen=True)
class Purpose:
    noun: str
    code: str  # The whole of a model.py. MODEL stands for the arguments that name the model.
    needs: str = "haizen's torch extra"
    # Whether one run of the model's graph is its answer. If not, bare tensors would look like success and
    # give the user nothing that they came for.
    is_one_run: bool = False


def takes(files: ModelFiles) -> Takes:
    config, processor = read_config(files, "config.json"), read_config(files, "preprocessor_config.json")
    processor = read_config(files, "processor_config.json").get("feature_extractor") or processor
    has_a_sampling_rate = isinstance(processor, dict) and "sampling_rate" in processor
    if has_a_sampling_rate or config.keys() & {"num_mel_bins", "conv_dim"}:
        return "audio"
    if "vision_config" in config or config.get("model_type") == "vision-encoder-decoder":
        return "image and text"
    return "image" if describes_images(files) or "num_channels" in config else "text"


def family_of_a_graph(files: ModelFiles) -> Literal["image", "text"] | None:
    """An ONNX graph may have no config, so only a processor or a tokenizer gives it a family."""
    return "image" if describes_images(files) else "text" if has_a_tokenizer(files) else None


def architecture_of(config: dict[str, Any]) -> str:
    names = config.get("architectures")
    return plain_name(names[0] if isinstance(names, list) and names else config.get("model_type"))


def plain_name(given: object) -> str:
    """Returns a name from a model's files, without anything that a terminal or a shell would act on."""
    return re.sub(r"[^\w./-]", "", str(given or "")[:200])


def writes_text(config: dict[str, Any]) -> bool:
    return bool(_WRITES_TEXT.fullmatch(architecture_of(config)))


def purpose_of(files: ModelFiles) -> Purpose:
    config, taken = read_config(files, "config.json"), takes(files)
    name = architecture_of(config)
    if "modules.json" in files.names:
        return _EMBEDDING
    if taken == "audio":
        return _speech(config)
    if taken == "image and text":
        writer = _IMAGE_CHAT if _has_a_chat_template(files) else _IMAGE_TO_TEXT
        return writer if writes_text(config) else _IMAGE_AND_TEXT
    if writes_text(config):
        is_to_text = config.get("is_encoder_decoder") or not name.endswith(("ForCausalLM", "LMHeadModel"))
        return _TEXT_TO_TEXT if is_to_text else _CHAT if _has_a_chat_template(files) else COMPLETION
    if task := next((task for ending, task in _PIPELINES.items() if name.endswith(ending)), None):
        answer = "run(image)" if taken == "image" else "run(text)"
    else:
        task = "image-feature-extraction" if taken == "image" else "feature-extraction"
        answer = "run(image)[0]" if taken == "image" else "run(text)[0]"
    noun, given = (
        ("an image model", "image: Image.Image") if taken == "image" else ("a text model", "text: str")
    )
    return Purpose(noun, _pipeline(task, given, answer), is_one_run=True)


def with_model_py(purpose: Purpose, files: ModelFiles, trusts_code: bool = False) -> str:
    """Returns the end of a refusal: a sentence, and then the file."""
    block = as_a_block(purpose.code, files, trusts_code)
    return f"save this as model.py and run `haizen serve model.py`, which needs {purpose.needs}{block}"


def as_a_block(code: str, files: ModelFiles, trusts_code: bool = False) -> str:
    """Fills in MODEL, and sets the code apart so that its lines survive in an error's message."""
    repository, revision = repository_of(files)
    arguments = json.dumps(repository if files.source.startswith("hf:") else _folder_of(files))
    arguments += f", revision={json.dumps(revision)}" * bool(revision and files.source.startswith("hf:"))
    arguments += ", trust_remote_code=True" * trusts_code
    return CODE_BLOCK + code.strip().replace("MODEL", arguments)


def repository_of(files: ModelFiles) -> tuple[str, str]:
    """Returns a hub source's repository, and its revision if one is named."""
    repository, _, revision = files.source.removeprefix("hf:").removeprefix("//").partition("@")
    return repository, revision


def _folder_of(files: ModelFiles) -> str:
    if "://" in files.source:
        return "its downloaded folder" if files.is_folder else "its downloaded file"
    return str(files.root if files.is_folder else files.root / files.names[0])


def _has_a_chat_template(files: ModelFiles) -> bool:
    has_a_file = any(name.startswith("chat_template.") for name in files.names)
    return has_a_file or "chat_template" in read_config(files, "tokenizer_config.json")


def _pipeline(task: str, given: str, answer: str) -> str:
    return (
        f"import transformers\n{_IMAGE * ('Image' in given)}"
        f'run = transformers.pipeline("{task}", MODEL)\n'
        f"def predict({given}):\n    return {answer}"
    )


def _speech(config: dict[str, Any]) -> Purpose:
    name, needs = architecture_of(config), "haizen's torch extra, and ffmpeg"
    if name.endswith("Classification"):
        return Purpose(
            "an audio classifier", _pipeline("audio-classification", "audio: bytes", "run(audio)"), needs
        )
    # Whisper refuses over 30 s of audio unless it is asked for timestamps.
    answer = "run(audio, return_timestamps=True)" if config.get("model_type") == "whisper" else "run(audio)"
    if (
        name.endswith(("ForCTC", "ForConditionalGeneration", "DecoderModel"))
        and "audio_encoder" not in config
    ):
        code = _pipeline("automatic-speech-recognition", "audio: bytes", answer)
        return Purpose("a speech-to-text model", code, needs)
    return Purpose("an audio model", "")


COMPLETION = Purpose(
    "a text generator",
    _pipeline("text-generation", "text: str", 'run(text, max_new_tokens=100)[0]["generated_text"]'),
)
_CHAT = Purpose(
    "a chat model",
    _pipeline(
        "text-generation",
        "text: str",
        'run([{"role": "user", "content": text}])[0]["generated_text"][-1]["content"]',
    ),
)
_TEXT_TO_TEXT = Purpose(
    "a text-to-text generator",
    dedent("""
    import transformers
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(MODEL)
    def predict(text: str):
        tokens = model.generate(**tokenizer(text, return_tensors="pt"), max_new_tokens=200)
        return tokenizer.decode(tokens[0], skip_special_tokens=True)
    """),
)
_IMAGE_TO_TEXT = Purpose(
    "a model that writes text about a picture",
    dedent("""
    import transformers
    from PIL import Image
    processor = transformers.AutoImageProcessor.from_pretrained(MODEL)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForImageTextToText.from_pretrained(MODEL)
    def predict(image: Image.Image):
        tokens = model.generate(**processor(image, return_tensors="pt"), max_new_tokens=100)
        return tokenizer.decode(tokens[0], skip_special_tokens=True)
    """),
)
_IMAGE_CHAT = Purpose(
    "a chat model that reads pictures",
    dedent("""
    import transformers
    from PIL import Image
    run = transformers.pipeline("image-text-to-text", MODEL)
    def predict(image: Image.Image, text: str):
        content = [{"type": "image", "image": image}, {"type": "text", "text": text}]
        return run(text=[{"role": "user", "content": content}])[0]["generated_text"][-1]["content"]
    """),
)
_IMAGE_AND_TEXT = Purpose(
    "a model that compares pictures with texts",
    _pipeline(
        "zero-shot-image-classification",
        "image: Image.Image, labels: list[str]",
        "run(image, candidate_labels=labels)",
    ),
)
_EMBEDDING = Purpose(
    "a sentence-transformers model",
    dedent("""
    import sentence_transformers
    model = sentence_transformers.SentenceTransformer(MODEL)
    def predict(text: str):
        return model.encode(text)
    """),
    "the package sentence-transformers",
)
DIFFUSION = Purpose(
    "a diffusers pipeline",
    dedent("""
    import diffusers
    run = diffusers.DiffusionPipeline.from_pretrained(MODEL)
    def predict(text: str):
        return run(text).images[0]
    """),
    "haizen's torch extra, and the package diffusers",
)
