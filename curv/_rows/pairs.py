"""Inner products of outer terms without forming their rows: ⟨Σ l⊗r, Σ l'⊗r'⟩ = Σ ⟨l, l'⟩⟨r, r'⟩."""

import torch
from torch import Tensor

from curv._rows.factor import Factor, inner_products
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
    left, right = (_all_products(a, b, dtype) for a, b in zip(first.sides, second.sides, strict=True))
    return (left * right).sum((0, 3, 6))


def _all_products(first: Factor, second: Factor, dtype: torch.dtype) -> Tensor:
    """(G, k, n, T, k', n', T'), where k or k' is 1 for a side that the stacks share."""
    if first.vocabulary and not second.vocabulary:
        return _all_products(second, first, dtype).permute(0, 4, 5, 6, 1, 2, 3)
    if second.vocabulary and not first.vocabulary:  # picked before any copy, since a vocabulary is wide
        indices = second.values[:, :, 0, 0]
        return first.matrices().mT[..., indices].movedim(2, 0).to(dtype)
    one, other = (factor.matrices(dtype).permute(2, 3, 0, 1, 4) for factor in (first, second))
    return inner_products(one.flatten(2), other.flatten(2), dtype).reshape(-1, *one.shape[2:], *other.shape[2:])
