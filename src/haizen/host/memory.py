"""Settings for glibc's allocator. With another C library they do nothing."""

import ctypes
import gc
import os

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3

# For a worker's environment: weights on huge pages take fewer TLB misses.
HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
# For a worker on a small device: its threads and sessions share one heap, and none keeps a pool of its own.
FRUGAL = {"HAIZEN_FRUGAL": "1", "GLIBC_TUNABLES": "glibc.malloc.arena_max=1"}


def is_frugal() -> bool:
    return "HAIZEN_FRUGAL" in os.environ


def settle_after_loading(has_large_buffers: bool = False) -> None:
    """Give back what loading used, and from now on reuse the buffers of one request for the next.

    By default glibc returns a photo's buffers to the kernel, and each request faults them in again. A
    framework such as PyTorch allocates every activation anew, so its buffers need wider bounds.
    """
    gc.collect()
    gc.freeze()  # What is alive now lives on, so later collections need not walk it.
    libc = ctypes.CDLL(None)
    if hasattr(libc, "malloc_trim"):
        libc.malloc_trim(0)
        libc.mallopt(_M_MMAP_THRESHOLD, (32 if has_large_buffers else 8) << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, (256 if has_large_buffers else 32) << 20)
