"""Reports built by hand, so that the tests of tables, files and logs know every number."""

import math

import torch

import curv

AWKWARD_NAMES = [
    "a b.weight",
    "a_b.weight",
    "a/b.weight",
    "a$b.weight",
    "$\\nosuchcommand$.weight",
    "<b>x</b>.weight",
    "a=b.weight",
    "a%3Db.weight",
    "a.b_weight",
    "a.b.weight",
    "a_b_weight",
    "total",
    "total ",
    "двa\n.bias",
]


def block(top=2.0, *, length=5, method="exact", route="fast"):
    ranks = torch.arange(1, length + 1, dtype=torch.float64)
    spectra = {
        "hess": top / ranks**2,
        "sigma": torch.tensor([top / 3, 0.0], dtype=torch.float64),
        "lyap": ranks[:0],
    }
    values = {"H_l2": top, "sigma_l2": top / 3, "rho": math.nan, "batch_openai": math.inf}
    return curv.Block(values, spectra, method, {"rho": "Σ lies outside <H>"}, 1200, route)


def report(names=("fc.weight", "fc.bias")):
    """The i-th parameter has H_l2 = i, from 1, and the total 100. The second took the general route."""
    blocks = {
        name: block(float(i), method="kron-sampled" if i == 1 else "exact", route="general" if i == 2 else "fast")
        for i, name in enumerate(names, 1)
    }
    return curv.Report(blocks, block(100.0, method="block-diagonal-sampled"), 64, 3)
