"""These run on the first GPU. TRAINER_GPU_TESTS_ON_CPU=1 runs those that can on the CPU, to test the tests."""

import os

import pytest
import torch


@pytest.fixture(scope="session")
def device():
    if os.environ.get("TRAINER_GPU_TESTS_ON_CPU"):
        return torch.device("cpu")
    assert torch.cuda.is_available(), f"torch {torch.__version__} sees no GPU"
    return torch.device("cuda", 0)
