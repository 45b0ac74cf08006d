"""An image model's pre-processing, from timm's or transformers' config files."""

import math
import re
from typing import Any, get_args

from haizen.compiler.detection_settings import LAYOUTS
from haizen.compiler.importers.base import UnknownTask, read_config, validated
from haizen.compiler.importers.class_config import timm_classes, transformers_classes
from haizen.sources.files import ModelFiles
from haizen.tasks.config import ClassifyImageConfig, DetectConfig, ImageSettings, Resample

_PILLOW_FILTERS: dict[int, Resample] = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}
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
}
_SQUARE_BY_DEFAULT = ("ViT", "Beit", "DeiT")  # For the others, a lone number is the shorter side.
_COMMON: dict[str, Any] = {
    "size": {"height": 224, "width": 224},
    "crop_size": 224,
    "resample": 3,
    "rescale_factor": 1 / 255,
    "image_mean": 0.5,
    "image_std": 0.5,
}
_DETR: dict[str, Any] = {
    "size": 800,
    "max_size": 1333,
    "resample": 2,
    "rescale_factor": 1 / 255,
    "image_mean": (0.485, 0.456, 0.406),
    "image_std": (0.229, 0.224, 0.225),
}
# For old configs that do not name their processor.
_PROCESSOR_OF_MODEL = {name.lower(): name for name in PROCESSORS} | {
    "resnet": "ConvNext", "regnet": "ConvNext", "convnextv2": "ConvNext", "swin": "ViT", "swinv2": "ViT",
}  # fmt: skip


@validated
def image_task(files: ModelFiles) -> ClassifyImageConfig | DetectConfig:
    config = read_config(files, "config.json")
    if "architecture" in config:
        return ClassifyImageConfig(timm_settings(config), timm_classes(config))
    if "DetrForObjectDetection" in (config.get("architectures") or ()):
        return _detr_task(config, read_config(files, "preprocessor_config.json"))
    if any("ForObjectDetection" in name for name in config.get("architectures") or ()):
        raise UnknownTask("only DETR's post-processing is known; --detection describes another detector's")
    if not any("ForImageClassification" in name for name in config.get("architectures") or ()):
        raise UnknownTask("its config.json does not name an image classifier")
    if "preprocessor_config.json" not in files.names:
        raise UnknownTask("it has no preprocessor_config.json")
    processor = read_config(files, "preprocessor_config.json")
    settings = transformers_settings(processor, config.get("model_type", ""))
    return ClassifyImageConfig(settings, transformers_classes(config))


def _detr_task(config: dict[str, Any], processor: dict[str, Any]) -> DetectConfig:
    named = processor.get("image_processor_type") or processor.get("feature_extractor_type") or "Detr"
    if not processor or not named.startswith("Detr"):
        raise UnknownTask("it has no preprocessor_config.json for DETR's own image processor")
    given = _DETR | {key: value for key, value in processor.items() if value is not None}
    if not given.get("do_resize", True) or given["resample"] not in _PILLOW_FILTERS or given.get("pad_size"):
        raise UnknownTask("its image processor pads, or does not resize with a supported filter")
    sizes: dict[str, Any]
    match given["size"]:
        case {"shortest_edge": int(shorter), "longest_edge": int(longer)}:
            sizes = {"resize": "shorter-side", "shorter_side": shorter, "longer_side": longer}
        case int(shorter):
            sizes = {"resize": "shorter-side", "shorter_side": shorter, "longer_side": given["max_size"]}
        case {"height": int(height), "width": int(width)}:
            sizes = {"resize": "stretch", "height": height, "width": width}
        case other:
            raise UnknownTask(f"its image size {other} is not supported")
    mean, std = _normalisation(given)
    return DetectConfig(
        **sizes,
        resample=_PILLOW_FILTERS[given["resample"]],
        fast=False,  # Its rounding moves some of DETR's scores by over 0.1, to save 1% of the time.
        mean=mean,
        std=std,
        layout="detr",
        **LAYOUTS["detr"],
        labels=transformers_classes(config).labels,
    )


def timm_settings(config: dict[str, Any]) -> ImageSettings:
    given = config.get("pretrained_cfg", config)
    channels, height, width = given.get("input_size", (3, 224, 224))
    fraction, mode = given.get("crop_pct") or 0.875, given.get("crop_mode") or "center"
    resample = given.get("interpolation", "bicubic")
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
            mean=_per_channel(given.get("mean", (0.485, 0.456, 0.406)), 255),
            std=_per_channel(given.get("std", (0.229, 0.224, 0.225)), 255),
        )
    )


def transformers_settings(processor: dict[str, Any], model_type: str) -> ImageSettings:
    named = processor.get("image_processor_type") or processor.get("feature_extractor_type") or ""
    kind = re.sub(r"(ImageProcessor|FeatureExtractor).*", "", named) or _PROCESSOR_OF_MODEL.get(
        model_type, ""
    )
    if kind not in PROCESSORS:
        raise UnknownTask(f"its image processor ({named or model_type}) is not supported")
    defaults = _COMMON | PROCESSORS[kind]
    given = defaults | {key: value for key, value in processor.items() if value is not None}
    if not given.get("do_resize", True) or given["resample"] not in _PILLOW_FILTERS or given.get("do_pad"):
        raise UnknownTask("its image processor pads, or does not resize with a supported filter")

    resize = _size(given["size"], number_is_shorter_side=kind not in _SQUARE_BY_DEFAULT)
    crop = _size(given["crop_size"], False) if given.get("do_center_crop") else resize
    if kind == "ConvNext" and isinstance(resize, int):
        if crop not in (resize, (resize, resize)):
            raise UnknownTask("its image processor crops twice")
        crop = (resize, resize)
        resize = int(resize / given["crop_pct"]) if resize < 384 else crop
    if isinstance(crop, int):
        raise UnknownTask("its image processor gives images of varying size")
    resample = _PILLOW_FILTERS[given["resample"]]
    return _checked(ImageSettings(resize, crop, resample, *_normalisation(given), "down"))


def _normalisation(given: dict[str, Any]) -> tuple[tuple[float, float, float], tuple[float, float, float]]:
    scale = 1 / given["rescale_factor"] if given.get("do_rescale", True) else 1
    mean, std = (given["image_mean"], given["image_std"]) if given.get("do_normalize", True) else (0, 1)
    return _per_channel(mean, scale), _per_channel(std, scale)


def _size(size: Any, number_is_shorter_side: bool) -> int | tuple[int, int]:
    match size:
        case int():
            return size if number_is_shorter_side else (size, size)
        case [height, width] | {"height": int(height), "width": int(width)}:
            return height, width
        case {"shortest_edge": int(side)} if not size.get("longest_edge"):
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
