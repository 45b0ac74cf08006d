"""Which task on pictures a model's config.json describes."""

from typing import Any, Literal

from haizen.tasks.config_files import is_timms

# These transformers models end in one vector for the picture. Of a model of pictures and text, only the
# picture's tower is served.
_BACKBONES = frozenset((
    "BeitModel", "BitModel", "CLIPModel", "CLIPVisionModel", "CLIPVisionModelWithProjection", "ConvNextModel",
    "ConvNextV2Model", "DeiTModel", "Dinov2Model", "Dinov2WithRegistersModel", "MobileNetV1Model",
    "MobileNetV2Model", "RegNetModel", "ResNetModel", "SiglipModel", "SiglipVisionModel", "SwinModel",
    "Swinv2Model", "ViTModel",
))  # fmt: skip

Kind = Literal["backbone", "classifier", "detector", "segmenter"]
_HEADS: dict[str, Kind] = {
    "ForImageClassification": "classifier",
    "ForObjectDetection": "detector",
    "ForSemanticSegmentation": "segmenter",
}


def kind_of_model(config: dict[str, Any]) -> Kind | None:
    if is_timms(config):
        settings = config.get("pretrained_cfg", {}) | config
        return "classifier" if settings.get("num_classes", 1000) else "backbone"
    names = config.get("architectures") or ()
    if not _BACKBONES.isdisjoint(names):
        return "backbone"
    return next((kind for head, kind in _HEADS.items() if any(head in name for name in names)), None)
