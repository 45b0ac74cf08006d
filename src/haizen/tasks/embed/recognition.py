"""An embedding's settings, from sentence-transformers' config files."""

from typing import Any, get_args

from msgspec.structs import replace

from haizen.artifacts.files import ModelFiles
from haizen.core.errors import MissingExtra
from haizen.core.settings import Pooling
from haizen.tasks.common.text.config import TextSettings
from haizen.tasks.common.text.text_config import (
    SENTENCE_MODEL_FILE,
    check_module,
    checked_encoder_file,
)
from haizen.tasks.config_files import UnknownTask, check_keys, is_installed, read_config
from haizen.tasks.embed.config import Activation, Dense, EmbedConfig, Prompt

# The poolings are in the order in which sentence-transformers joins them. Each has its older flag, its newer
# name, and haizen's name.
_POOLINGS: tuple[tuple[str, str, Pooling], ...] = (
    ("cls_token", "cls", "cls"),
    ("max_tokens", "max", "max"),
    ("mean_tokens", "mean", "mean"),
    ("mean_sqrt_len_tokens", "mean_sqrt_len_tokens", "mean_sqrt"),
    ("weightedmean_tokens", "weightedmean", "weighted_mean"),
    ("lasttoken", "lasttoken", "last"),
)

_MODEL_KEYS = (
    "prompts", "default_prompt_name", "truncate_dim",
    # These change no vector.
    "__version__", "requirements", "similarity_fn_name",
)  # fmt: skip
_LENGTH_KEYS = ("query_length", "document_length")
_DIMENSION_KEYS = ("embedding_dimension", "word_embedding_dimension")
_POOLING_KEYS = (
    *_DIMENSION_KEYS,
    "pooling_mode",
    "include_prompt",
    *(f"pooling_mode_{flag}" for flag, _, _ in _POOLINGS),
)
_DENSE_KEYS = ("in_features", "out_features", "bias", "activation_function", "use_residual")
_ON_THE_POOLED_VECTOR = dict.fromkeys(("module_input_name", "module_output_name"), "sentence_embedding")


def embedding_config(files: ModelFiles, plain: TextSettings) -> EmbedConfig:
    model = read_config(files, SENTENCE_MODEL_FILE)
    check_keys(SENTENCE_MODEL_FILE, model, _MODEL_KEYS, {"model_type": "SentenceTransformer"})
    _, (_, pooling_path), *later = _modules(files)
    check_keys(name := f"{pooling_path}/config.json", pooling := read_config(files, name), _POOLING_KEYS)
    encoder = checked_encoder_file(
        files, "feature-extraction", "last_hidden_state", "token_embeddings", _LENGTH_KEYS
    )
    if (dimensions := model.get("truncate_dim")) is not None and dimensions < 1:
        raise ValueError(f"truncate_dim is {dimensions}")
    prefix = (model.get("prompts") or {}).get(model.get("default_prompt_name")) or ""
    poolings = _poolings(pooling)
    width = next((pooling[key] for key in _DIMENSION_KEYS if key in pooling), None)
    dense, normalize = _dense_and_normalize(files, later, width and width * len(poolings))
    return EmbedConfig(
        replace(plain, max_tokens=encoder.get("max_seq_length") or plain.max_tokens, prefix=prefix),
        poolings,
        normalize,
        dimensions,
        dense,
        _prompts(model, encoder),
        bool(pooling.get("include_prompt", True)),
        width,
    )


def dense_weights_in(files: ModelFiles) -> list[str]:
    """Returns the files of the Dense modules' weights. Faulty settings are left for recognition to report."""
    try:
        paths = [path for kind, path in _modules(files) if kind == "Dense"]
    except (UnknownTask, TypeError, LookupError, AttributeError):
        return []
    return [name for path in paths if (name := weights_of(files, path))]


def weights_of(files: ModelFiles, module_path: str) -> str | None:
    names = (f"{module_path}/{name}" for name in ("model.safetensors", "pytorch_model.bin"))
    return next((name for name in names if name in files.names), None)


def _modules(files: ModelFiles) -> list[tuple[str, str]]:
    """Returns each module's kind and folder."""
    modules = read_config(files, "modules.json")
    # A class from any other package is the repository's own code, whatever its name.
    kinds = [
        kind.rpartition(".")[2] if kind.startswith("sentence_transformers.") else kind
        for kind in (module["type"] for module in modules)
    ]
    if kinds[:2] != ["Transformer", "Pooling"] or set(kinds[2:]) - {"Dense", "Normalize"}:
        raise UnknownTask(
            f"its modules ({', '.join(kinds)}) are not Transformer and Pooling, and then Dense or Normalize"
        )
    for module in modules:
        check_module(module)
    if modules[0].get("path"):
        raise UnknownTask(f"its Transformer module lies in the folder {modules[0]['path']}, not at the top")
    return [(kind, module.get("path", "")) for kind, module in zip(kinds, modules, strict=True)]


def _dense_and_normalize(
    files: ModelFiles, modules: list[tuple[str, str]], width: int | None
) -> tuple[tuple[Dense, ...], bool]:
    """Returns the Dense modules that follow the pooling, and whether a Normalize module comes last."""
    layers, normalizes = [], False
    for kind, path in modules:
        settings = read_config(files, name := f"{path}/config.json")
        check_keys(name, settings, _DENSE_KEYS if kind == "Dense" else (), _ON_THE_POOLED_VECTOR)
        if kind == "Dense":
            layers.append(layer := _dense(files, path, settings, normalizes))
            if width not in (None, layer.inputs):
                raise UnknownTask(f"its module {path} takes {layer.inputs} numbers, but is given {width}")
            width = layer.outputs
        normalizes = kind == "Normalize"
    return tuple(layers), normalizes


def _dense(files: ModelFiles, path: str, settings: dict[str, Any], normalizes_first: bool) -> Dense:
    if not settings or (weights := weights_of(files, path)) is None:
        raise UnknownTask(f"its module {path} lacks its config.json or its model.safetensors")
    if weights.endswith(".bin") and files.spec.task in (None, "embed") and not is_installed("torch"):
        raise MissingExtra(f"{files.source}, whose {weights} is a pickle and not safetensors,", "torch")
    function = settings.get("activation_function", "torch.nn.Tanh")
    activation = function.rpartition(".")[2]
    if not function.startswith("torch.nn.") or activation not in get_args(Activation):
        raise UnknownTask(f"its module {path} has the activation {function}, which is not supported")
    sizes = settings["in_features"], settings["out_features"]
    has_a_bias, has_a_residual = settings.get("bias", True), settings.get("use_residual", False)
    return Dense(path, *sizes, has_a_bias, activation, has_a_residual, normalizes_first)


def _prompts(model: dict[str, Any], encoder: dict[str, Any]) -> dict[str, Prompt]:
    """The names `query` and `document` also bring the limits that `encode_query` and `encode_document` do."""
    prompts = {name: Prompt(text or "") for name, text in (model.get("prompts") or {}).items()}
    for name in ("query", "document"):
        if (limit := encoder.get(f"{name}_length")) is not None:
            if limit < 1:
                raise ValueError(f"{name}_length is {limit}")
            prompts[name] = replace(prompts.get(name, Prompt("")), max_tokens=limit)
    return prompts


def _poolings(config: dict[str, Any]) -> tuple[Pooling, ...]:
    named = config.get("pooling_mode") or [
        name for flag, name, _ in _POOLINGS if config.get(f"pooling_mode_{flag}")
    ]
    names = [named] if isinstance(named, str) else named
    ours = {name: pooling for _, name, pooling in _POOLINGS}
    if not names or set(names) - ours.keys():
        raise UnknownTask(f"its pooling ({', '.join(names) or 'none'}) is not supported")
    return tuple(ours[name] for name in names)
