"""Inner products of outer terms without forming their rows: ⟨Σ l⊗r, Σ l'⊗r'⟩ = Σ ⟨l, l'⟩⟨r, r'⟩."""

import torch
from torch import Tensor

from curv._rows.factor import Factor, inner_products
from curv._rows.terms import OuterTerm


def cost(first: OuterTerm, second: OuterTerm) -> int:
    """The multiplications that the inner product of two rows takes."""
    widths = (min(a.stored_width, b.stored_width) for a, b in zip(first.sides, second.sides, strict=True))
    return first.layout[0] * first.positions * second.positions * (sum(widths) + 1)


def matching_pairs(first: OuterTerm, second: OuterTerm, dtype: torch.dtype) -> Tensor:
    """The inner product of each row of `first` with the same row of `second`, (k, n)."""
    mine = [side.matrices(dtype) for side in first.sides]
    theirs = mine if first is second else [side.matrices(dtype) for side in second.sides]
    left, right = (inner_products(a, b, dtype) for a, b in zip(mine, theirs, strict=True))
    return (left * right).sum((2, 3, 4))


def all_pairs(first: OuterTerm, second: OuterTerm, dtype: torch.dtype) -> Tensor:
    """The inner product of each row of `first` with every row of `second`, (k, n, k', n')."""
    left, right = (_all_products(a, b, dtype) for a, b in zip(first.sides, second.sides, strict=True))
    return (left * right).sum((0, 3, 6))


def _all_products(first: Factor, second: Factor, dtype: torch.dtype) -> Tensor:
    """Inner products of all vectors, (G, k, n, T, k', n', T'). k or k' is 1 for a factor that the stacks share."""
    if first.vocabulary and not second.vocabulary:
        return _all_products(second, first, dtype).permute(0, 4, 5, 6, 1, 2, 3)
    if second.vocabulary and not first.vocabulary:  # index before copying: `first` is as wide as the vocabulary
        indices = second.values[:, :, 0, 0]
        return first.matrices().mT[..., indices].movedim(2, 0).to(dtype)
    one, other = (factor.matrices(dtype).permute(2, 3, 0, 1, 4) for factor in (first, second))
    return inner_products(one.flatten(2), other.flatten(2), dtype).reshape(-1, *one.shape[2:], *other.shape[2:])
