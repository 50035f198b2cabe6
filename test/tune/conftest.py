import itertools

import pytest
import torch


@pytest.fixture(autouse=True)
def _seeded_and_steps_take_equally_long(monkeypatch):
    """The sizes that are tried depend on the timings."""
    torch.manual_seed(0)
    monkeypatch.setattr("time.perf_counter", itertools.count().__next__)
