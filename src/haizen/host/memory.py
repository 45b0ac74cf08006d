"""How much memory a process holds, and settings for glibc's allocator, which do nothing without it."""

import contextlib
import ctypes
import gc
import os
import re
import signal
from pathlib import Path

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_MADV_PAGEOUT = 21  # Unlike MADV_DONTNEED, it loses nothing if another thread has just reused the addresses.
_PYTHONS_THRESHOLD, _OBJECTS_BETWEEN_COLLECTIONS = gc.get_threshold()[0], 50_000

# These variables put a worker's weights on huge pages, which cause fewer TLB misses.
HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
# On a small device, these variables make a worker's threads and sessions share one heap with no own pools.
FRUGAL = {"HAIZEN_FRUGAL": "1", "GLIBC_TUNABLES": "glibc.malloc.arena_max=1"}


def held_by(pid: int) -> tuple[int, int]:
    """Returns the resident bytes of a process and its descendants, as (now, peak).

    The peak is the process's own peak plus its descendants' present size. Shared libraries count in each
    process, so a sum over several processes may overestimate but never underestimates.
    """
    own, *others = map(_resident, _family_of(pid))
    theirs = sum(now for now, _ in others)
    return own[0] + theirs, own[1] + theirs


def pause(pid: int, is_paused: bool) -> None:
    """Stops or resumes a child and its descendants. A stopped process cannot grow."""
    for each in _family_of(pid):
        with contextlib.suppress(OSError):
            os.kill(each, signal.SIGSTOP if is_paused else signal.SIGCONT)


def _resident(pid: int) -> tuple[int, int]:
    with contextlib.suppress(OSError):
        found = re.search(rb"VmHWM:\s*(\d+) kB\nVmRSS:\s*(\d+)", Path(f"/proc/{pid}/status").read_bytes())
        if found:
            return int(found[2]) * 1024, int(found[1]) * 1024
    import psutil

    with contextlib.suppress(psutil.Error):
        return (size := psutil.Process(pid).memory_info().rss), size
    return 0, 0


def _family_of(pid: int) -> list[int]:
    family = [pid]
    if Path(f"/proc/self/task/{os.getpid()}/children").exists():  # psutil would scan every process.
        for member in family:
            with contextlib.suppress(OSError):
                for thread in Path(f"/proc/{member}/task").iterdir():
                    with contextlib.suppress(OSError):
                        family += map(int, (thread / "children").read_bytes().split())
        return family
    import psutil

    with contextlib.suppress(psutil.Error):
        family += [each.pid for each in psutil.Process(pid).children(recursive=True)]
    return family


def is_frugal() -> bool:
    return "HAIZEN_FRUGAL" in os.environ


def collect_garbage_rarely() -> None:
    """Makes garbage collection rare. Call it before loading, which makes millions of objects and frees few.

    By default Python looks for cycles after every 700 new objects, which takes a quarter of the time of
    importing PyTorch.
    """
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)


def give_back(folder: Path) -> None:
    """Returns freed memory to the system, and with it the pages of the folder's files that are mapped.

    An engine maps a model's weights, and usually reads them only once, to copy them into its own layout. A
    page that is needed again is read again.
    """
    libc = ctypes.CDLL(None)
    if not hasattr(libc, "malloc_trim"):
        return
    libc.malloc_trim(0)
    inside = os.fsencode(f"{folder.resolve()}/")
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/maps").read_bytes().splitlines():
            span, *_, file = line.split(maxsplit=5)
            if file.startswith(inside):
                start, end = (int(address, 16) for address in span.split(b"-"))
                libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), _MADV_PAGEOUT)


def settle_after_loading(has_large_buffers: bool = False) -> None:
    """Give back what loading used, and from now on reuse the buffers of one request for the next.

    By default glibc returns a photo's buffers to the kernel, and each request faults them in again. A
    framework such as PyTorch allocates every activation anew, so its buffers need wider bounds.
    """
    if gc.get_threshold()[0] == _OBJECTS_BETWEEN_COLLECTIONS:  # A threshold that the model set stays.
        gc.set_threshold(_PYTHONS_THRESHOLD)
    gc.collect()
    gc.freeze()  # The objects that are alive now will stay alive, so later collections need not scan them.
    libc = ctypes.CDLL(None)
    if hasattr(libc, "malloc_trim"):
        libc.malloc_trim(0)
        libc.mallopt(_M_MMAP_THRESHOLD, (32 if has_large_buffers else 8) << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, (256 if has_large_buffers else 32) << 20)
