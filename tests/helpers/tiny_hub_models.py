"""Tiny random models, saved by transformers as a repository on the hub holds them.

Their weights are large enough that answers depend on every input. BERT, DistilBERT, RoBERTa, XLM-RoBERTa,
CamemBERT, MPNet, ViT and DINOv2 compile without a PyTorch export. Any other `model_type` takes that export.
"""

import json
import os
import string

from support import library
from tokenizers import ByteLevelBPETokenizer

# Any other word is spelt out from single characters, so that it has several tokens.
WORDS = [
    "the", "a", "an", "of", "in", "to", "and", "is", "was", "it", "this", "that", "who", "what", "where",
    "about", "not", "very", "good", "bad", "film", "cat", "dog", "paris", "london", "berlin", "france",
    "anna", "lives", "works", "city", "capital", "example", "query", "passage", "text", "yes", "no",
]  # fmt: skip
_CHARACTERS = string.ascii_letters + string.digits + string.punctuation + "éü東京"
_HIDE = "import sys\nsys.modules.update(dict.fromkeys({names!r}))\n"
_PYTORCH = ("torch", "torchvision", "timm", "transformers", "sentence_transformers", "onnxscript")


def tiny_tokenizer(model_type="bert", **settings):
    """Returns a real tokenizer of the kind that this family uses. WordPiece ones lowercase by default."""
    transformers = library("transformers")
    known = [*WORDS, *(word.capitalize() for word in WORDS)]
    specials = ["<s>", "<pad>", "</s>", "<unk>"]
    if model_type in ("roberta", "bart"):
        trained = ByteLevelBPETokenizer()
        trained.train_from_iterator(
            [" ".join(known)] * 2, 400, show_progress=False, special_tokens=[*specials, "<mask>"]
        )
        model = json.loads(trained.to_str())["model"]
        return transformers.RobertaTokenizer(model["vocab"], list(map(tuple, model["merges"])), **settings)
    if model_type in ("xlm-roberta", "camembert"):
        pieces = dict.fromkeys([*specials, "<mask>", "▁", *_CHARACTERS, *(f"▁{word}" for word in known)])
        return transformers.XLMRobertaTokenizer([(piece, -1.0) for piece in pieces], **settings)
    kind, specials = transformers.BertTokenizer, ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    if model_type == "mpnet":
        kind, specials = transformers.MPNetTokenizer, ["<s>", "<pad>", "</s>", "[UNK]", "<mask>"]
    elif model_type == "distilbert":
        kind = transformers.DistilBertTokenizer
    pieces = dict.fromkeys([*specials, *_CHARACTERS, *(f"##{each}" for each in _CHARACTERS), *known])
    return kind({piece: number for number, piece in enumerate(pieces)}, **settings)


def tiny_text_model(
    folder, model_type="bert", head="", *, labels=(), max_tokens=64, tokenizer=None, **config
):
    """Saves a model and its tokenizer, and returns the folder.

    `head` is "SequenceClassification", "TokenClassification", "QuestionAnswering", "MaskedLM", or empty for
    the bare encoder. `tokenizer` holds the tokenizer's settings, as {"do_lower_case": False}.
    """
    made = tiny_tokenizer(model_type, model_max_length=max_tokens, **tokenizer or {})
    is_offset = model_type in ("roberta", "xlm-roberta", "camembert", "mpnet")
    sizes = {"vocab_size": len(made), "max_position_embeddings": max_tokens + 2 * is_offset}
    _save(folder, model_type, head, labels, sizes | {"pad_token_id": made.pad_token_id} | config)
    made.save_pretrained(folder)
    return folder


def tiny_image_model(folder, model_type="vit", head="ImageClassification", *, labels=(), size=32, **config):
    """Saves a model and a processor that gives `size` pixels, and returns the folder."""
    _save(folder, model_type, head, labels, {"image_size": size, "patch_size": 8} | config)
    processor = {"image_processor_type": "ViTImageProcessor", "size": {"height": size, "width": size}}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return folder


def as_a_sentence_model(folder, pooling="mean_tokens", normalize=True):
    """Adds sentence-transformers' files to a bare encoder's folder, and returns the folder."""
    config = json.loads((folder / "config.json").read_text())
    kinds = [("", "Transformer"), ("1_Pooling", "Pooling"), *[("2_Normalize", "Normalize")] * normalize]
    modules = [
        {"idx": number, "name": str(number), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for number, (path, kind) in enumerate(kinds)
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir()
    modes = {"pooling_mode_mean_tokens": False, f"pooling_mode_{pooling}": True}
    width = config.get("hidden_size") or config["dim"]
    (folder / "1_Pooling/config.json").write_text(json.dumps({"word_embedding_dimension": width} | modes))
    return folder


def without_pytorch(folder):
    """Returns environment variables under which PyTorch and transformers cannot be imported.

    A compile under them is the base install's, and is also spared the seconds that those imports take.
    """
    (folder := folder / "without-pytorch").mkdir(exist_ok=True)
    (folder / "sitecustomize.py").write_text(_HIDE.format(names=_PYTORCH))
    return {"PYTHONPATH": os.pathsep.join(filter(None, (str(folder), os.environ.get("PYTHONPATH"))))}


def _save(folder, model_type, head, labels, config):
    transformers, torch = library("transformers"), library("torch")
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    if model_type == "distilbert":
        sizes = {"dim": 16, "n_layers": 2, "n_heads": 2, "hidden_dim": 24}
    elif not model_type.startswith("dinov2"):
        sizes["intermediate_size"] = 24
    if labels:
        sizes |= {"id2label": dict(enumerate(labels)), "label2id": {name: n for n, name in enumerate(labels)}}
    settings = transformers.AutoConfig.for_model(model_type, **sizes | config)
    name = type(settings).__name__.removesuffix("Config") + (f"For{head}" if head else "Model")
    model = getattr(transformers, name)(settings)
    # transformers starts biases at 0 and norms at 1, which would hide a graph that leaves one out.
    random = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        noise = torch.randn(weight.shape, generator=random)
        if weight.ndim == 1:
            weight.data.copy_(0.1 * noise + (not name.endswith("bias")))
        else:
            weight.data.copy_(
                1.5 * noise / (weight[0].numel() if weight.ndim != 3 else weight.shape[2]) ** 0.5
            )
    model.save_pretrained(folder)
