"""The settings of the C library's allocator for fine-tuning on a CPU."""

import ctypes
import platform

M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3
MAX_TRIM_THRESHOLD = 2**31 - 1
MAX_MMAP_THRESHOLD = 32 * 2**20


def retain_freed_memory() -> None:
    """Make glibc keep freed memory for reuse, for the rest of the process.

    Each step frees its gradients and activations. By default glibc returns them to the kernel, and the next step's
    page faults then take a tenth of its time.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_THRESHOLD, MAX_MMAP_THRESHOLD)
        libc.mallopt(M_TRIM_THRESHOLD, MAX_TRIM_THRESHOLD)
