"""DETR's settings, from transformers' config files."""

from typing import Any

from haizen.tasks.common.classes.recognition import transformers_classes
from haizen.tasks.common.images.image_config import (
    PILLOW_FILTERS,
    PROCESSOR_KEYS,
    PROCESSOR_ONLY,
    SWITCHES,
    normalisation,
    with_defaults,
)
from haizen.tasks.config_files import UnknownTask, check_keys
from haizen.tasks.detect.config import DetectConfig
from haizen.tasks.detect.settings import LAYOUTS

_DETR: dict[str, Any] = SWITCHES | {
    "size": 800,
    "max_size": 1333,
    "resample": 2,
    "rescale_factor": 1 / 255,
    "image_mean": (0.485, 0.456, 0.406),
    "image_std": (0.229, 0.224, 0.225),
}
# DETR pads only to the largest picture of a batch, and each runs alone here. The rest concern training.
_DETR_KEYS = (
    *PROCESSOR_KEYS, "max_size", "do_pad", "pad_and_return_pixel_mask", "crop_size",
    "format", "do_convert_annotations", "return_segmentation_masks", "masks_path",
)  # fmt: skip


def detr_config(config: dict[str, Any], processor: dict[str, Any]) -> DetectConfig:
    named = processor.get("image_processor_type") or processor.get("feature_extractor_type") or "Detr"
    if not processor or not named.startswith("Detr"):
        raise UnknownTask("it has no preprocessor_config.json for DETR's own image processor")
    check_keys("image processor", processor, _DETR_KEYS, PROCESSOR_ONLY | {"do_center_crop": False})
    given = with_defaults(_DETR, processor)
    sizes: dict[str, Any]
    match given["size"]:
        case {"shortest_edge": int(shorter), "longest_edge": int(longer), **others} if not others:
            sizes = {"resize": "shorter-side", "shorter_side": shorter, "longer_side": longer}
        case int(shorter) if given["max_size"]:
            sizes = {"resize": "shorter-side", "shorter_side": shorter, "longer_side": given["max_size"]}
        case {"height": int(height), "width": int(width), **others} if not others:
            sizes = {"resize": "stretch", "height": height, "width": width}
        case other:
            raise UnknownTask(f"its image size {other} is not supported")
    mean, std = normalisation(given)
    return DetectConfig(
        **sizes,
        resample=PILLOW_FILTERS[given["resample"]],
        # The fast decoder would save 1% of the time, but moves some of DETR's scores by over 0.1.
        fast=False,
        mean=mean,
        std=std,
        layout="detr",
        **LAYOUTS["detr"],
        labels=transformers_classes(config).labels,
    )
