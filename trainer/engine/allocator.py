"""Tell glibc what to do with freed memory, for training on a CPU."""

import ctypes
import os
import platform
import shutil
import sys

_M_MXFAST, _M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = 1, -1, -3
_TUNABLES, _THREAD_CACHE = "GLIBC_TUNABLES", "glibc.malloc.tcache_count"


def restart_without_thread_cache() -> None:
    """Start this command again in the same process, with a setting that glibc reads only at the start.

    Aligning a tensor leaves a few bytes on either side. In glibc's thread cache or its fast bins, those never join the
    freed tensor again, whose place is then just too small for the next one of its size. Activations take a third more
    room that way, and each is written to memory that the processor has not cached.
    """
    tunables = os.environ.get(_TUNABLES, "")
    has_begun, may_have_gpu = "torch" in sys.modules, shutil.which("nvidia-smi") is not None
    if _is_glibc() and not (has_begun or may_have_gpu or _THREAD_CACHE in tunables):
        setting = {_TUNABLES: f"{tunables}:{_THREAD_CACHE}=0".lstrip(":")}
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | setting)


def keep_freed_memory() -> None:
    """Keep it in the process, which otherwise spends much of each step on page faults."""
    _set({_M_MXFAST: 0, _M_TRIM_THRESHOLD: -1, _M_MMAP_THRESHOLD: 32 * 2**20})  # the most that glibc takes


def return_freed_memory() -> None:
    """Give large blocks back at once. Recomputed layers leave holes in a heap that come to several times their size."""
    _set({_M_MMAP_THRESHOLD: 2**22})


def trim_heap() -> None:
    """Give back what is free now, so that other processes can use it."""
    if _is_glibc():
        ctypes.CDLL(None).malloc_trim(0)


def _set(options: dict[int, int]) -> None:
    if _is_glibc():
        for option, value in options.items():
            ctypes.CDLL(None).mallopt(option, value)


def _is_glibc() -> bool:
    return platform.libc_ver()[0] == "glibc"
