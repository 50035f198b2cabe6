"""Inner products of outer terms without forming their rows: ⟨Σ l⊗r, Σ l'⊗r'⟩ = Σ ⟨l, l'⟩⟨r, r'⟩."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from curv._rows.factor import Factor, inner_products
from curv._rows.terms import OuterTerm

_STRIPS, _THINNEST = 4, 32  # more strips would spare more of the products, but thin ones are slow


def cost(first: OuterTerm, second: OuterTerm) -> int:
    """Multiplications for one pair of rows."""
    widths = (min(a.stored_width, b.stored_width) for a, b in zip(first.sides, second.sides, strict=True))
    return first.layout[0] * first.positions * second.positions * (sum(widths) + 1)


def matching_pairs(first: OuterTerm, second: OuterTerm, dtype: torch.dtype) -> Tensor:
    """Each row with the same row of `second`, (k, n)."""
    mine = [side.matrices(dtype) for side in first.sides]
    if first is second:
        strips = own_pairs(mine[0].mT, mine[1].mT, lambda a, b: inner_products(a.mT, b.mT, dtype))
        head, *rest = ((left * right).sum((2, 3, 4)) for left, right in strips)
        return sum(rest, head)
    left, right = (inner_products(a, b.matrices(dtype), dtype) for a, b in zip(mine, second.sides, strict=True))
    return (left * right).sum((2, 3, 4))


def own_pairs(
    left: Tensor, right: Tensor, products: Callable[[Tensor, Tensor], Tensor]
) -> Iterator[tuple[Tensor, Tensor]]:
    """The inner products of each side's positions, (..., T, features), in strips that cover one triangle.

    `products` takes S and S' positions to (..., S, S'). The left's are doubled where they also stand for their
    mirror image."""
    length = left.shape[-2]
    width = -(-length // max(1, min(_STRIPS, length // _THINNEST)))
    while left.shape[-2] > width:
        (left_head, left_rest), (right_head, right_rest) = (side.tensor_split((width,), -2) for side in (left, right))
        first = products(left_head, left)
        first[..., width:].mul_(2)
        yield first, products(right_head, right)
        left, right = left_rest, right_rest
    yield products(left, left), products(right, right)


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
