"""`curv.curvature` against curvlinops, wherever both have the same matrix."""

import pytest
import torch
from operator_cases import cut
from torch import nn
from torch.testing import assert_close

import curv

if not hasattr(torch.jit, "script"):
    pytest.skip("curvlinops' dependencies need TorchScript, which this torch lacks", allow_module_level=True)
# `make` installs it. The `test` extra cannot: it needs a torchvision, which would replace torch.
curvlinops = pytest.importorskip("curvlinops")

PEERS = {
    "hessian": "HessianLinearOperator",
    "ggn": "GGNLinearOperator",
    "fisher": "EFLinearOperator",
    "kron": "KFACLinearOperator",
    "ekfac": "EKFACLinearOperator",
}


@pytest.mark.parametrize("kind", PEERS)
@pytest.mark.parametrize("convolution", [False, True])
def test_products_agree(kind, convolution):
    first = nn.Conv2d(2, 3, 2) if convolution else nn.Sequential(nn.Flatten(), nn.Linear(18, 12))
    model = nn.Sequential(first, nn.Sigmoid(), nn.Flatten(), nn.Linear(12, 4)).double()
    data, loss = cut((torch.randn(30, 2, 3, 3).double(), torch.arange(30) % 4), 16), nn.CrossEntropyLoss()
    options = {"fisher_type": "type-2", "kfac_approx": "reduce"} if kind in ("kron", "ekfac") else {}
    theirs = getattr(curvlinops, PEERS[kind])(model, loss, list(model.parameters()), data, **options)
    vectors = torch.randn(theirs.shape[0], 2).double()
    assert_close(curv.curvature(model, data, loss, kind=kind) @ vectors, theirs @ vectors)
