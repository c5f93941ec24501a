"""Each fails once its library no longer needs the patch in trainer/model/patches.py."""

import inspect
from importlib.metadata import distribution


def test_bitsandbytes_still_fetches_a_kernel_when_it_is_imported():
    source = distribution("bitsandbytes").locate_file("bitsandbytes/backends/cpu/ops.py").read_text()

    assert "get_kernel(" in source and "environ" not in source


def test_deepspeed_still_builds_its_shared_memory_op_unasked():
    from deepspeed.comm.torch import build_shm_op

    source = inspect.getsource(build_shm_op)
    assert "__compatible_ops__" in source and "environ" not in source
