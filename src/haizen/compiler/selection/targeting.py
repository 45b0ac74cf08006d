"""What changes when a bundle is for another machine."""

from haizen.core.targets import Target
from haizen.host import cpu
from haizen.runtime.engines.base import Engine, installed_engines

_PORTABLE_ENGINE = "onnxruntime"


def engines_for(target: Target | None) -> dict[str, Engine]:
    """Returns the engines that may make builds for a target, or all installed ones if there is no target."""
    return {
        name: each for name, each in installed_engines().items() if not target or name == _PORTABLE_ENGINE
    }


def engines_on_the_device() -> list[str]:
    """Returns a targeted bundle's engines: ONNX Runtime on the CPU, and on CUDA if the device has it."""
    return [name for name in installed_engines() if name in (_PORTABLE_ENGINE, "cuda")]


def notes_for(target: Target) -> list[str]:
    notes = [
        f"For {target.name} ({target.architecture} Linux), with ONNX Runtime alone. Every answer was checked "
        f"and every time taken here, on {cpu.features()[0]}. Nothing was timed on {target.name}.",
        "The bundle keeps each build that passed. Its first start on the device checks their answers, times "
        "them, and chooses the build and the threads again.",
    ]
    return [*notes, target.advice] if target.advice else notes
