"""The check of each Hessian, and products in float16."""

import copy

import oracle
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import curv


def classifier():
    model = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 3))
    return model, (torch.randn(8, 3), torch.arange(8) % 3), F.cross_entropy


class Fused(nn.Module):
    """Weight norm by a name that `plain_forms` does not replace, as in TorchScript."""

    def __init__(self):
        super().__init__()
        self.direction, self.length = nn.Parameter(torch.randn(3, 3)), nn.Parameter(torch.ones(3, 1))

    def forward(self, x):
        return x @ torch.ops.aten._weight_norm(self.direction, self.length, 0)


def test_a_wrong_second_derivative_is_refused_by_name():
    _, batch, loss = classifier()
    with pytest.raises(curv.CurvError, match="fused weight norm"):
        curv.curvature(Fused(), batch, loss, kind="hessian")


def test_a_hook_that_makes_the_hessian_asymmetric_is_refused():
    model, batch, loss = classifier()
    model[1].register_forward_hook(lambda layer, args, output: output.register_hook(lambda g: g / g.norm()) and None)
    with pytest.raises(curv.CurvError, match="not symmetric"):
        curv.curvature(model, batch, loss, kind="hessian")


def test_an_operation_without_a_second_derivative_is_refused_by_name():
    model, batch, _ = classifier()
    with pytest.raises(curv.CurvError, match="multi_margin_loss"):
        curv.curvature(model, batch, nn.MultiMarginLoss(p=2), kind="hessian")


class Coarse(nn.Sequential):
    def forward(self, x):
        with torch.autocast("cpu", torch.bfloat16):
            return super().forward(x).float()


@pytest.mark.parametrize("seed", range(5))
def test_rounding_inside_the_model_is_not_taken_for_asymmetry(seed):
    torch.manual_seed(seed)
    model, batch, loss = classifier()
    expected = torch.linalg.eigvalsh(oracle.hessian(model, batch, loss))[-1]
    top = curv.curvature(Coarse(*model), batch, loss, kind="hessian").top_eigenvalues(1, tol=1e-2)
    assert float(top) == pytest.approx(float(expected), rel=0.03)


def test_a_zero_hessian_passes():
    op = curv.curvature(nn.Linear(3, 1), (torch.randn(4, 3), torch.zeros(4, 1)), nn.L1Loss(), kind="hessian")
    assert not (op @ torch.ones(4)).any()


@pytest.mark.parametrize("kind", ["hessian", "ggn"])
@pytest.mark.parametrize("cause", ["factor", "good fit"])
def test_a_tiny_loss_in_float16(kind, cause):
    """A good fit has a tiny loss and an ordinary curvature, which the same scale would overflow."""
    model, (x, y), _ = classifier()
    model, x = model.half(), x.half()
    if cause == "good fit":
        y = model(x).detach().float() + 1e-4

    def loss(output, targets):
        output = output.to(torch.promote_types(output.dtype, torch.float32))
        return 1e-9 * F.cross_entropy(output, targets) if cause == "factor" else (output - targets).square().mean()

    exact = oracle.hessian if kind == "hessian" else oracle.gauss_newton
    expected = torch.linalg.eigvalsh(exact(copy.deepcopy(model).double(), (x.double(), y), loss))[-1]
    top = curv.curvature(model, (x, y), loss, kind=kind).top_eigenvalues(1)
    assert float(top) == pytest.approx(float(expected), rel=0.02, abs=0)


def test_a_tiny_loss_under_float16_autocast():
    model, batch, loss = classifier()
    expected = 1e-9 * torch.linalg.eigvalsh(oracle.hessian(model, batch, loss))[-1]
    with torch.autocast("cpu", torch.float16):
        op = curv.curvature(model, batch, lambda output, y: 1e-9 * loss(output.float(), y), kind="hessian")
    assert float(op.top_eigenvalues(1)) == pytest.approx(float(expected), rel=0.02, abs=0)


@pytest.mark.parametrize("seed", range(3))
def test_cancellation_is_not_taken_for_asymmetry(seed):
    class Offset(nn.Sequential):
        def forward(self, x):
            hidden = self[1](self[0](x))
            return self[2](hidden + 3e3 * hidden.sum(1, keepdim=True) - 3e3 * hidden.sum(1, keepdim=True))

    torch.manual_seed(seed)
    model, batch, loss = classifier()
    found = curv.curvature(Offset(*model), batch, loss, kind="hessian") @ torch.eye(38)
    expected = oracle.hessian(model, batch, loss)
    assert (found - expected).norm() < 0.01 * expected.norm()


@pytest.mark.parametrize("kind", ["fisher", "kron", "ekfac", "diag"])
def test_a_tiny_loss_in_float16_by_rows(kind):
    model, (x, y), loss = classifier()

    def top(model, dtype):
        op = curv.curvature(model, (x.half().to(dtype), y), lambda output, y: 1e-9 * loss(output, y), kind=kind)
        return float(op.top_eigenvalues(1))

    expected = top(copy.deepcopy(model.half()).double(), torch.float64)
    assert top(model, torch.float16) == pytest.approx(expected, rel=0.02, abs=0)
