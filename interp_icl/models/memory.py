"""Keep the process's memory level over a long job."""

import ctypes
import os
import platform

import torch

_TRIM = ctypes.CDLL(None).malloc_trim if platform.libc_ver()[0] == "glibc" else None


def prepare_memory() -> None:
    """Call before the first product. Both settings last for the process.

    oneDNN keeps compiled code for 1,024 shapes unless told otherwise before its first use, and ragged
    batches fill that with hundreds of MB. glibc reuses freed blocks only up to the size of the largest freed
    so far, and faults larger ones in afresh each time.
    """
    for name in ("LRU_CACHE_CAPACITY", "ONEDNN_PRIMITIVE_CACHE_CAPACITY"):
        os.environ.setdefault(name, "64")
    torch.empty(30 * 2**20, dtype=torch.uint8)


def release_memory() -> None:
    """Give freed memory back. Batches of changing shapes leave gaps that glibc would otherwise keep."""
    if _TRIM is not None:
        _TRIM(0)
