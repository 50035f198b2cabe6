"""An accelerator's generator is shared by all threads, and has no private copy."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import curv


def product(*arguments):
    operator = curv.curvature(*arguments, kind="hessian")
    return operator @ torch.ones(operator.shape[0], device=arguments[1][0].device)


def norms(*arguments):
    return curv.per_example_sq_norms(*arguments)


def setup(device, rate):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Dropout(rate), nn.Linear(8, 2)).to(device)
    return model, (torch.randn(12, 3).to(device), (torch.arange(12) % 2).to(device))


@pytest.mark.parametrize("call", [norms, product])
def test_another_threads_draws_do_not_repeat(device, call):
    def draw():
        return torch.rand((), device=device).item()

    model, batch = setup(device, 0.5)
    model.eval()
    drawn = []
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        model.register_forward_pre_hook(lambda *_: drawn.append(pool.submit(draw).result()))
        call(model, batch, F.cross_entropy)
    drawn.append(draw())
    assert len(set(drawn)) == len(drawn) > 2


@pytest.mark.parametrize("call", [norms, product])
def test_dropout_is_replayed_and_rewound_beside_an_idle_thread(device, call):
    expected = call(*setup(device, 0.5), F.cross_entropy), torch.rand(3, device=device)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        result = call(*setup(device, 0.5), F.cross_entropy), torch.rand(3, device=device)
    torch.testing.assert_close(result, expected)
