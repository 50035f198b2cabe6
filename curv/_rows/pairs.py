"""Inner products of outer terms without forming their rows: ⟨Σ l⊗r, Σ l'⊗r'⟩ = Σ ⟨l, l'⟩⟨r, r'⟩."""

import torch
from torch import Tensor

from curv._rows.factor import inner_products
from curv._rows.terms import OuterTerm


def cost(first: OuterTerm, second: OuterTerm) -> int:
    """Multiplications for one pair of rows."""
    widths = (min(a.stored_width, b.stored_width) for a, b in zip(first.sides, second.sides, strict=True))
    return first.layout[0] * first.positions * second.positions * (sum(widths) + 1)


def matching_pairs(first: OuterTerm, second: OuterTerm, dtype: torch.dtype) -> Tensor:
    """Each row with the same row of `second`, (k, n)."""
    products = []
    for a, b in zip(first.sides, second.sides, strict=True):
        matrices = a.matrices(dtype)
        products.append(inner_products(matrices, matrices if a is b else b.matrices(dtype), dtype))
    return (products[0] * products[1]).sum((2, 3, 4))


def all_pairs(first: OuterTerm, second: OuterTerm, dtype: torch.dtype) -> Tensor:
    """Each row with every row of `second`, (k, n, k', n')."""
    products = []
    for a, b in zip(first.sides, second.sides, strict=True):
        one, other = (factor.matrices(dtype).permute(2, 3, 0, 1, 4) for factor in (a, b))
        product = inner_products(one.flatten(2), other.flatten(2), dtype)
        products.append(product.reshape(-1, *one.shape[2:], *other.shape[2:]))
    return (products[0] * products[1]).sum((0, 3, 6))
