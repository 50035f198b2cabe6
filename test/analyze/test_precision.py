"""Float32 and float16 models give the statistics of their float64 copies, also on ill-conditioned data."""

import copy

import pytest
import torch
from torch import nn

import curv


def inputs(kind):
    x = torch.randn(3, 64, 128)
    if kind == "repeated":
        x[1] = x[0]
    if kind == "nearly dependent":
        x[1] = x[0] + 3e-3 * x[1]
    return x[0] + 1e-3 * x if kind == "nearly equal" else x


class Pooled(nn.Sequential):
    def forward(self, x):
        return super().forward(x).mean(1)


@pytest.mark.parametrize(
    ("kind", "scale"),
    [("distinct", 1), ("repeated", 1), ("nearly dependent", 1), ("nearly equal", 1), ("distinct", 1e-24)],
)
def test_a_float32_model_gives_the_statistics_of_float64(kind, scale):
    model, x, y = Pooled(nn.Linear(128, 128), nn.Tanh(), nn.Linear(128, 2)), inputs(kind), torch.ones(3, 2)

    def block(model, dtype):
        def loss(output, targets):
            return scale * (output - targets).square().mean()

        return curv.analyze(model, (x.to(dtype), y.to(dtype)), loss, params="0.weight")["0.weight"]

    found, expected = block(model, torch.float32), block(copy.deepcopy(model).double(), torch.float64)
    keys = "H_l2", "H_rank", "sigma_l2", "grad_fro", "grad_curv", "batch_openai", "regret_newton"
    assert [found[key] for key in keys] == pytest.approx([expected[key] for key in keys], rel=1e-3, abs=0)


@pytest.mark.parametrize("options", [{}, {"method": "kron"}, {"samples": 2}])
def test_a_tiny_loss_in_float16_does_not_underflow(options):
    model, x, y = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 3)).half(), torch.randn(8, 3), torch.arange(8)

    def total(model, dtype):
        def loss(output, targets):
            return 1e-9 * nn.functional.cross_entropy(output, targets)

        block = curv.analyze(model, (x.half().to(dtype), y % 3), loss, **options).total
        return [block[key] for key in ("H_l2", "grad_fro", "grad_curv", "sigma_l2")]

    expected = total(copy.deepcopy(model).double(), torch.float64)
    assert total(model, torch.float16) == pytest.approx(expected, rel=0.02, abs=0)
