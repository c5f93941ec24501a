"""The places where a library leaves no other way. tests/model/test_patches.py fails once one is no longer needed."""

import importlib
import logging
import sys


def import_bitsandbytes_offline() -> None:
    """On some CPUs, importing bitsandbytes downloads an inference kernel from the Hub, and no setting stops that."""
    if "bitsandbytes" in sys.modules:
        return
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    kernels = sys.modules.get("kernels")
    sys.modules["kernels"] = None  # type: ignore[assignment]  # makes its import fail, which bitsandbytes allows for
    try:
        importlib.import_module("bitsandbytes")
    finally:
        del sys.modules["kernels"]
        if kernels is not None:
            sys.modules["kernels"] = kernels


def skip_deepspeed_shared_memory_op() -> None:
    """On a CPU, DeepSpeed compiles this op on first use, and no setting stops that.

    It takes minutes, and a build that is killed leaves a lock on which every later run hangs.
    """
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
