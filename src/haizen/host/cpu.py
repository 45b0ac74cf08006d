"""Which CPU this is, and how many of its cores we may use."""

import functools
import math
import os
import platform
from pathlib import Path

# Instruction sets that select other kernels, which round and saturate differently.
_KERNEL_FLAGS = frozenset({
    "avx", "avx2", "fma", "avx512f", "avx512bw", "avx512_vnni", "avx_vnni", "avx_vnni_int8", "avx512_bf16",
    "avx512_fp16", "amx_int8", "amx_bf16", "asimd", "asimddp", "i8mm", "bf16", "sve", "sve2", "sme",
})  # fmt: skip
# These make oneDNN behave like an older CPU.
_KERNEL_CAPS = ("ONEDNN_MAX_CPU_ISA", "DNNL_MAX_CPU_ISA")
IN_THE_BACKGROUND = "HAIZEN_IN_THE_BACKGROUND"
# On a Ray node, this limits the cores of the processes that one replica starts.
RESERVED_CORES = "HAIZEN_RESERVED_CORES"


@functools.cache
def _cpuinfo() -> dict[str, str]:
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        return {}
    pairs = (line.partition(":") for line in reversed(lines))
    return {key.strip(): value.strip() for key, _, value in pairs}


def name() -> str:
    info = _cpuinfo()
    model = info.get("model name") or info.get("Model") or platform.processor() or platform.machine()
    # Virtual machines often hide the generation in the name, but not in these numbers.
    return f"{model} (family {info['cpu family']}, model {info['model']})" if "cpu family" in info else model


def features() -> tuple[str, ...]:
    info = _cpuinfo()
    flags = _KERNEL_FLAGS.intersection(info.get("flags", info.get("Features", "")).split())
    caps = [f"{cap}={os.environ[cap]}" for cap in _KERNEL_CAPS if os.environ.get(cap)]
    return (platform.machine(), *sorted(flags), *caps)


def int8_sums_saturate() -> bool:
    """Returns whether this CPU's int8 sums can overflow.

    Without VNNI, x86 adds pairs of int8 products in 16 bits, and pixels are large enough to overflow those.
    """
    found = features()
    return found[0] == "x86_64" and not any("vnni" in name or "amx" in name for name in found)


def cores() -> int:
    """Cores that this process may use, within its affinity, its reservation and its cgroup's quota."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    allowed = min(allowed, int(os.environ.get(RESERVED_CORES) or allowed))
    quota = cgroup_quota(Path("/sys/fs/cgroup"), Path("/proc/self/cgroup"))
    return allowed if quota is None else max(1, min(allowed, math.floor(quota)))


def cgroup_quota(root: Path, membership: Path) -> float | None:
    """The tightest CPU quota, in cores, of this process's cgroup and its ancestors (v1 or v2)."""
    quotas = []
    for line in _words(membership):
        _, controllers, group = [*line.split(":", 2), "", ""][:3]
        if controllers and "cpu" not in controllers.split(","):
            continue
        relative = Path(group.lstrip("/"))
        for folder in (root / controllers / level for level in (relative, *relative.parents)):
            match _words(folder / "cpu.max", folder / "cpu.cfs_quota_us", folder / "cpu.cfs_period_us"):
                case [quota, period] if quota.isdigit():
                    quotas.append(int(quota) / int(period))
    return min(quotas, default=None)


def _words(*files: Path) -> list[str]:
    return [word for file in files if os.access(file, os.R_OK) for word in file.read_text().split()]


def ticks_used_by(pid: int) -> int | None:
    """CPU time that a process has used, in clock ticks; None where that cannot be read."""
    fields = _status_of(pid)
    return int(fields[11]) + int(fields[12]) if fields else None


def is_stopped(pid: int) -> bool:
    return _status_of(pid)[:1] == ["T"]


def _status_of(pid: int) -> list[str]:
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except OSError:
        return []


def is_in_the_background() -> bool:
    """Returns whether this process runs at low priority beside live traffic, where timings mean nothing."""
    return IN_THE_BACKGROUND in os.environ


def is_timing_quick() -> bool:
    """Returns whether to time each build only once, which starts a model sooner but may miss the fastest."""
    return os.environ.get("HAIZEN_QUICK_TIMING", "") not in ("", "0")
