"""An image model's pre-processing, from timm's or transformers' config files."""

import math
import re
from typing import Any, get_args

from haizen.artifacts.files import ModelFiles
from haizen.tasks.common.images.architectures import kind_of_model
from haizen.tasks.common.images.config import ImageSettings, Resample
from haizen.tasks.config_files import UnknownTask, check_keys, is_timms, read_config

PILLOW_FILTERS: dict[int, Resample] = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}
_CLIP = {
    "size": {"shortest_edge": 224},
    "do_center_crop": True,
    "image_mean": (0.48145466, 0.4578275, 0.40821073),
    "image_std": (0.26862954, 0.26130258, 0.27577711),
}
_MOBILENET = {"size": {"shortest_edge": 256}, "do_center_crop": True, "resample": 2}
# The image processors that we reproduce, with what each assumes where its config is silent.
PROCESSORS: dict[str, dict[str, Any]] = {
    "ViT": {"resample": 2},
    "Beit": {},
    "Siglip": {},
    "DeiT": {"size": {"height": 256, "width": 256}, "do_center_crop": True},
    "ConvNext": {"size": {"shortest_edge": 384}, "crop_pct": 0.875},
    "Bit": _CLIP,
    "CLIP": _CLIP,
    "MobileNetV1": _MOBILENET,
    "MobileNetV2": _MOBILENET,
    "Segformer": {
        "size": {"height": 512, "width": 512},
        "resample": 2,
        "image_mean": (0.485, 0.456, 0.406),
        "image_std": (0.229, 0.224, 0.225),
    },
}
_SQUARE_BY_DEFAULT = ("ViT", "Beit", "DeiT", "Segformer")  # For others, a lone number is the shorter side.
SWITCHES = {"do_resize": True, "do_rescale": True, "do_normalize": True}
_COMMON: dict[str, Any] = SWITCHES | {
    "size": {"height": 224, "width": 224},
    "crop_size": 224,
    "resample": 3,
    "rescale_factor": 1 / 255,
    "image_mean": 0.5,
    "image_std": 0.5,
}
# For old configs that do not name their processor.
_PROCESSOR_OF_MODEL = {name.lower(): name for name in PROCESSORS} | {
    "resnet": "ConvNext", "regnet": "ConvNext", "convnextv2": "ConvNext", "swin": "ViT", "swinv2": "ViT",
    "dinov2": "Bit", "upernet": "Segformer",
}  # fmt: skip

PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
PROCESSOR_KEYS = (
    *SWITCHES, "size", "resample", "rescale_factor", "image_mean", "image_std", "default_to_square",
    "image_processor_type", "feature_extractor_type",
    # These concern other parts of a processor, training targets or the device. Every photo becomes RGB.
    "processor_class", "_processor_class", "_valid_processor_keys", "transformers_version",
    "image_seq_length", "do_reduce_labels", "reduce_labels", "device", "return_tensors", "disable_grouping",
    "do_convert_rgb",
)  # fmt: skip
PROCESSOR_ONLY = {"data_format": "channels_first"} | dict.fromkeys(
    ("input_data_format", "pad_size", "auto_map")
)
_CLASSIFIER_KEYS = (*PROCESSOR_KEYS, "do_center_crop", "crop_size", "crop_pct", "use_square_size")

_TIMM_KEYS = (
    "architecture", "pretrained_cfg", "model_args", "global_pool", "num_features", "num_classes", "tag",
    "labels", "label_names", "label_descriptions",
    # These describe the weights and their origin.
    "url", "file", "hf_hub_id", "hf_hub_filename", "source", "custom_load", "first_conv", "classifier",
    "pool_size", "license", "description", "origin_url", "paper_name", "paper_ids", "notes",
    # transformers adds these when it saves a timm model. `timm_classes` reads the problem's type.
    "architectures", "model_type", "transformers_version", "_name_or_path", "dtype", "torch_dtype",
    "initializer_range", "finetuning_task", "use_cache", "_attn_implementation_autoset", "problem_type",
)  # fmt: skip
_TIMM_PREPROCESSING_KEYS = (
    "input_size", "fixed_input_size", "interpolation", "crop_pct", "crop_mode", "mean", "std",
    # timm's default transform does not use these.
    "test_input_size", "test_crop_pct", "test_pool_size", "min_input_size",
)  # fmt: skip


def describes_images(files: ModelFiles) -> bool:
    config = read_config(files, "config.json")
    return bool(kind_of_model(config) or processor_of(files))


def settings_in(files: ModelFiles) -> ImageSettings:
    """Returns the pre-processing that a timm or transformers model's own files describe."""
    config = read_config(files, "config.json")
    if is_timms(config):
        check_that_timm_says_enough(config, files)
        return timm_settings(config)
    if not (processor := processor_of(files)):
        raise UnknownTask("it has no preprocessor_config.json")
    return transformers_settings(processor, config.get("model_type", ""))


def processor_of(files: ModelFiles) -> dict[str, Any]:
    """Returns the image processor's settings. transformers 5 saves them inside processor_config.json, and
    prefers that file.
    """
    alone, whole = (read_config(files, name) for name in PROCESSOR_FILES)
    processor: dict[str, Any] = whole.get("image_processor") or alone
    return processor


def with_defaults(defaults: dict[str, Any], processor: dict[str, Any]) -> dict[str, Any]:
    """Fills in a processor's defaults. As in transformers, a null overrides one, so a null switch is off."""
    given = defaults | processor
    needed = ["size", "resample"] + ["rescale_factor"] * bool(given["do_rescale"])
    needed += ["image_mean", "image_std"] * bool(given["do_normalize"])
    needed += ["crop_size"] * bool(given.get("do_center_crop")) + ["crop_pct"] * ("crop_pct" in defaults)
    for key in (key for key in needed if given.get(key) is None):
        raise UnknownTask(f"its image processor needs `{key}`, which is null")
    if not given["do_resize"] or given["resample"] not in PILLOW_FILTERS:
        raise UnknownTask("its image processor does not resize with a supported filter")
    if isinstance(given["size"], dict):
        given["size"] = {key: value for key, value in given["size"].items() if value is not None}
    return given


def check_that_timm_says_enough(config: dict[str, Any], files: ModelFiles) -> None:
    """Raises UnknownTask if an exported graph's config omits its input size, mean or std. timm's defaults
    hold for weights that timm loads, but for an exported graph they would be a guess.
    """
    given = config.get("pretrained_cfg", config)
    is_exported = {"model.safetensors", "pytorch_model.bin"}.isdisjoint(files.names)
    if is_exported and (missing := [key for key in ("input_size", "mean", "std") if not given.get(key)]):
        raise UnknownTask(f"its config.json gives no {' or '.join(f'`{key}`' for key in missing)}")


def timm_preprocessing(config: dict[str, Any]) -> dict[str, Any]:
    """Returns the config's `pretrained_cfg`, with the input size adjusted by the model's own arguments."""
    known, only = (*_TIMM_KEYS, *_TIMM_PREPROCESSING_KEYS), {"label_offset": 0, "do_pooling": True}
    given = dict(config.get("pretrained_cfg", config))
    check_keys("config.json", given, known, only)
    # timm does not read pre-processing from the top of a file that has `pretrained_cfg`.
    outside = {key: value for key, value in config.items() if key not in given or given[key] != value}
    for key in outside.keys() & _TIMM_PREPROCESSING_KEYS:
        raise UnknownTask(f"its config.json has `{key}` outside `pretrained_cfg`")
    check_keys("config.json", outside, known, only)
    arguments = config.get("model_args") or {}
    channels, *size = given.get("input_size") or (3, 224, 224)
    is_fixed = given.get("fixed_input_size") and arguments.get("strict_img_size") is not False
    is_fixed = is_fixed and not (arguments.get("dynamic_img_size") or arguments.get("use_naflex"))
    if is_fixed and (side := arguments.get("img_size")):
        size = side if isinstance(side, list) else [side, side]
    return given | {"input_size": (arguments.get("in_chans") or channels, *size)}


def timm_settings(config: dict[str, Any]) -> ImageSettings:
    given = timm_preprocessing(config)
    channels, height, width = given["input_size"]
    fraction, mode = given.get("crop_pct") or 0.875, given.get("crop_mode") or "center"
    resample: Any = given.get("interpolation") or "bicubic"
    if channels != 3 or resample not in get_args(Resample):
        raise UnknownTask(f"it takes {channels}-channel images resized by {resample}")
    scaled = (math.floor(height / fraction), math.floor(width / fraction))
    if mode != "squash" and (mode != "center" or height != width):
        raise UnknownTask(f"its {mode} crop to {height}x{width} is not supported")
    return _checked(
        ImageSettings(
            resize=scaled if mode == "squash" else scaled[0],
            crop=(height, width),
            resample=resample,
            mean=_per_channel(given.get("mean") or (0.485, 0.456, 0.406), 255),
            std=_per_channel(given.get("std") or (0.229, 0.224, 0.225), 255),
        )
    )


def transformers_settings(processor: dict[str, Any], model_type: str) -> ImageSettings:
    named = processor.get("image_processor_type") or processor.get("feature_extractor_type") or ""
    kind = re.sub(r"(ImageProcessor|FeatureExtractor).*", "", named) or _PROCESSOR_OF_MODEL.get(
        model_type, ""
    )
    if kind not in PROCESSORS:
        raise UnknownTask(f"its image processor ({named or model_type}) is not supported")
    # SegFormer's processor accepts `do_center_crop`, but does not crop.
    only = {"do_pad": False} | ({"do_center_crop": False} if kind == "Segformer" else {})
    check_keys("image processor", processor, _CLASSIFIER_KEYS, PROCESSOR_ONLY | only)
    given = with_defaults(_COMMON | PROCESSORS[kind], processor)

    resize = _size(given["size"], not given.get("default_to_square", kind in _SQUARE_BY_DEFAULT))
    if given.get("use_square_size"):
        # Only CLIP reads it, and transformers' versions agree only for its default size.
        if kind != "CLIP" or resize != 224:
            raise UnknownTask(
                "its image processor sets `use_square_size`, which is not supported at its size"
            )
        resize = (224, 224)
    crop = _size(given["crop_size"], False) if given.get("do_center_crop") else resize
    if kind == "ConvNext":
        if not isinstance(resize, int):
            raise UnknownTask("its image processor needs a `size` with `shortest_edge`")
        if crop not in (resize, (resize, resize)):
            raise UnknownTask("its image processor crops twice")
        crop = (resize, resize)
        resize = int(resize / given["crop_pct"]) if resize < 384 else crop
    if isinstance(crop, int):
        raise UnknownTask("its image processor gives images of varying size")
    resample = PILLOW_FILTERS[given["resample"]]
    return _checked(ImageSettings(resize, crop, resample, *normalisation(given), "down"))


def normalisation(given: dict[str, Any]) -> tuple[tuple[float, float, float], tuple[float, float, float]]:
    scale = 1 / given["rescale_factor"] if given["do_rescale"] else 1
    mean, std = (given["image_mean"], given["image_std"]) if given["do_normalize"] else (0, 1)
    return _per_channel(mean, scale), _per_channel(std, scale)


def _size(size: Any, number_is_shorter_side: bool) -> int | tuple[int, int]:
    match size:
        case int():
            return size if number_is_shorter_side else (size, size)
        case [height, width]:
            return height, width
        case {"height": int(height), "width": int(width), **others} if not any(others.values()):
            return height, width
        case {"shortest_edge": int(side), **others} if not any(others.values()):
            return side
    raise UnknownTask(f"its image size {size} is not supported")


def _per_channel(values: Any, scale: float) -> tuple[float, float, float]:
    listed = [values] * 3 if isinstance(values, int | float) else values
    if len(listed) != 3:
        raise UnknownTask(f"it takes {len(listed)}-channel images")
    return listed[0] * scale, listed[1] * scale, listed[2] * scale


def _checked(settings: ImageSettings) -> ImageSettings:
    smallest = (settings.resize,) * 2 if isinstance(settings.resize, int) else settings.resize
    if settings.crop[0] > smallest[0] or settings.crop[1] > smallest[1]:
        raise UnknownTask("its crop is larger than the resized image")
    return settings
