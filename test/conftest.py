import os

import pytest
import torch
from hypothesis import HealthCheck, settings

from curv._workload.workload import open_workloads

os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")

settings.register_profile(
    "quick",
    max_examples=20,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _no_workload_is_left_open():
    yield
    left_open = open_workloads.copy()
    open_workloads.clear()  # so that only the test at fault fails
    assert not left_open
