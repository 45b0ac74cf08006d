"""How many NVIDIA GPUs this process may use, without importing a framework."""

import os
import subprocess


def gpu_count() -> int:
    try:
        listed = subprocess.run(["nvidia-smi", "-L"], capture_output=True, timeout=30, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return 0
    count = sum(line.startswith(b"GPU ") for line in listed.splitlines())
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return count
    return min(
        count, sum(bool(name.strip()) and not name.strip().startswith("-") for name in visible.split(","))
    )
