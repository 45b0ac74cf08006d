"""The machines that `haizen compile --target` knows, by our names and by SageMaker Neo's."""

from dataclasses import dataclass
from typing import Literal

from haizen.core.errors import SetupError
from haizen.core.strict import hint


@dataclass(frozen=True)
class Target:
    name: str
    architecture: Literal["aarch64", "x86_64"]
    advice: str = ""


_ON_ITS_CPU = "It will run on the CPU, and leave the board's GPU or NPU idle."
_ON_A_GPU = "It will run on the CPU, unless onnxruntime-gpu is installed there."
_SERVED: tuple[tuple[Literal["aarch64", "x86_64"], str, str], ...] = (
    ("aarch64", "linux-arm64 ml_m6g ml_c6g", ""),
    ("aarch64", "rasp3b rasp4b", "The Pi needs a 64-bit system, where Neo's builds were for a 32-bit one."),
    ("aarch64", "jetson_nano jetson_tx1 jetson_tx2 jetson_xavier", _ON_ITS_CPU),
    ("aarch64", "imx8qm imx8mplus rk3399 aisage jacinto_tda4vm", _ON_ITS_CPU),
    ("x86_64", "linux-x86_64 lambda ml_m4 ml_m5 ml_c4 ml_c5 sbe_c", ""),
    ("x86_64", "deeplens", _ON_ITS_CPU),
    ("x86_64", "ml_p2 ml_p3 ml_g4dn", _ON_A_GPU),
)
_REFUSED = (
    ("rk3288 sitara_am57x linux-arm_eabi linux-arm_eabihf linux-x86", "ONNX Runtime has no 32-bit wheels"),
    ("ml_inf1 ml_inf2 ml_trn1 ml_eia2", "its accelerator needs AWS's own compiler; ml_c5 is for its CPU"),
    ("amba_cv2 amba_cv22 amba_cv25", "it needs Ambarella's own compiler"),
    ("qcs603 qcs605 android", "haizen does not run on Android"),
    ("x86_win32 x86_win64", "haizen does not run on Windows"),
    ("coreml", "haizen does not write Core ML"),
)
TARGETS = {name: Target(name, kind, advice) for kind, names, advice in _SERVED for name in names.split()}


def target_named(name: str) -> Target:
    if target := TARGETS.get(name.lower()):
        return target
    for names, reason in _REFUSED:
        if name.lower() in names.split():
            raise SetupError(f"the target {name} cannot be served: {reason}")
    raise SetupError(f"there is no target {name[:60]!r}; {hint(name, TARGETS, 'targets')}")
