"""Which models `resnet.py` can build without PyTorch."""

import re
from typing import Any

from haizen.tasks.config_files import is_timms

# Weights show a network's depth, widths and groups, but not its activation, normalisation or blur
# pooling. These timm names all use ReLU, batch norm and plain strides.
TIMM_NAMES = re.compile(r"(wide_|se)?res(net|next)\d+[cdst]?(_2|_\d+x\d+d)?")


def is_member(config: dict[str, Any]) -> bool:
    if is_timms(config):
        return (
            bool(TIMM_NAMES.fullmatch(str(config["architecture"])))
            and not config.get("model_args")
            and config.get("global_pool", "avg") == "avg"
        )
    return (
        config.get("architectures") in (["ResNetForImageClassification"], ["ResNetModel"])
        and config.get("hidden_act", "relu") == "relu"
    )
