"""‖H‖₂, gᵀHg and tr(HΣ) from matrix-vector products with the root V, for an H = VᵀV too large to decompose."""

from collections.abc import Sequence

import torch
from torch import Tensor

from curv._linalg.hutchinson import deflated_sum, trace_sample
from curv._linalg.lanczos import lanczos
from curv._linalg.matrix import Matrix
from curv._rows import Rows
from curv._stats.moments import CurvatureScalars

_NOISE_PRODUCTS = 24  # enough to estimate tr(HΣ) within a few percent


def _inner_products(first: Sequence[Rows], second: Sequence[Rows], weights: Tensor) -> Tensor:
    """A Bᵀ weights, where A and B are the blocks of `first` and `second` concatenated along the parameter axis.

    `weights` is (rows of B,) or (rows of B, j). Only one block's parameter-sized vectors exist at a time.
    """
    return torch.stack([a.matvec(b.rmatvec(weights)) for a, b in zip(first, second, strict=True)]).sum(0)


def iterative_measures(gradients: Sequence[Rows], roots: Sequence[Rows], trace: float) -> CurvatureScalars:
    """The `CurvatureScalars` of all blocks together, cross terms included. `trace` is tr(VᵀV).

    Lanczos and Hutchinson's estimator work on VVᵀ and an n × n matrix, which are much smaller than P × P.
    """
    examples, count, dtype, device = len(gradients[0]), len(roots[0]), roots[0].dtype, roots[0].device
    generator = torch.Generator().manual_seed(0)

    gram = Matrix(lambda block: _inner_products(roots, roots, block.T).T.contiguous(), count, dtype, device)
    # An eigenvalue's error is about the square of its residual.
    top = lanczos(gram, 1, largest=True, tol=3e-3, max_products=100, generator=generator).values

    mean = torch.full((examples,), 1 / examples, dtype=dtype, device=device)
    along_gradient = _inner_products(roots, gradients, mean).square().sum()

    def curved_noise(block: Tensor) -> Tensor:
        """Products with (G − g) H (G − g)ᵀ / n, whose trace is tr(HΣ)."""
        products = _inner_products(gradients, roots, _inner_products(roots, gradients, block.T - block.mean(1)))
        return ((products - products.mean(0)) / examples).T.contiguous()

    along_noise, _ = deflated_sum(
        Matrix(curved_noise, examples, dtype, device), trace_sample, _NOISE_PRODUCTS, generator
    )
    return CurvatureScalars(max(float(top), 0), trace, float(along_gradient), max(float(along_noise), 0))
