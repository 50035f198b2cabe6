"""What the tests of `curv.curvature` share."""

import oracle
import torch
from torch import nn

KINDS = ("hessian", "ggn", "fisher", "kron", "ekfac", "diag")


def classifier(examples=11):
    model = nn.Sequential(nn.Linear(5, 4), nn.Tanh(), nn.Linear(4, 3)).double()
    return model, (torch.randn(examples, 5).double(), torch.arange(examples) % 3), nn.CrossEntropyLoss()


def cut(batch, size):
    return list(zip(*(tensor.split(size) for tensor in batch), strict=True))


def dense(op):
    return op @ torch.eye(op.shape[0], dtype=op.dtype)


def expected_matrix(kind, model, batch, loss, form="reduce", names=None):
    if kind in ("kron", "ekfac"):
        blocks = oracle.curvature_blocks(model, batch, loss, "exact", names=names)
        used = [name for name, block in blocks.items() if block.any()]
        return torch.block_diag(*(blocks | oracle.curvature_blocks(model, batch, loss, kind, form, used)).values())
    function = {"hessian": oracle.hessian, "fisher": oracle.fisher}.get(kind, oracle.gauss_newton)
    matrix = function(model, batch, loss, names)
    return matrix.diag().diag() if kind == "diag" else matrix


def trained(model, batch, loss):
    """Adam after one step, when its denominator is |g| + ε; and D^-½."""
    optimizer = torch.optim.Adam(model.parameters(), eps=1e-3)
    loss(model(batch[0]), batch[1]).backward()
    optimizer.step()
    return optimizer, torch.cat([p.grad.flatten().abs() + 1e-3 for p in model.parameters()]).rsqrt()
