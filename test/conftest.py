import gc
import importlib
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


def pytest_addoption(parser):
    parser.addoption("--device", help="the accelerator for test/devices: cuda, mps, or standin, which needs none")


def pytest_ignore_collect(collection_path, config):
    """The stand-in changes torch for the whole process, so test/devices has a run of its own."""
    if collection_path.name == "devices" and not config.getoption("device"):
        return True
    return None


@pytest.fixture(scope="session")
def device(pytestconfig):
    name = pytestconfig.getoption("device")
    if name is None:
        pytest.skip("needs --device")
    return importlib.import_module("standin").DEVICE if name == "standin" else torch.empty(0, device=name).device


@pytest.fixture(autouse=True, scope="module")
def _old_objects_are_not_scanned():
    """With all the frameworks imported, each full collection would take a second."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _no_workload_or_monitor_is_left_open():
    backward = torch.autograd._engine_run_backward
    yield
    assert torch.autograd._engine_run_backward is backward
    left_open = open_workloads.copy()
    open_workloads.clear()  # so that only the test at fault fails
    assert not left_open
