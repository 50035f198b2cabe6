"""Inner products of outer terms without forming their rows: ⟨Σ l⊗r, Σ l'⊗r'⟩ = Σ ⟨l, l'⟩⟨r, r'⟩."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from curv._rows.factor import Factor, inner_products
from curv._rows.terms import OuterTerm

_STRIPS, _THINNEST = 4, 32  # more strips skip more of the lower triangle, but thin ones are slow


def cost(first: OuterTerm, second: OuterTerm) -> int:
    """The multiplications that the inner product of two rows takes."""
    widths = (min(a.stored_width, b.stored_width) for a, b in zip(first.sides, second.sides, strict=True))
    return first.layout[0] * first.positions * second.positions * (sum(widths) + 1)


def matching_pairs(first: OuterTerm, second: OuterTerm, dtype: torch.dtype) -> Tensor:
    """The inner product of each row of `first` with the same row of `second`, (k, n)."""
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
    """Yield strips (a, b) of the position Gram matrices of `left` and `right`, both (..., T, features).

    The sum of a * b over all strips is the row's squared norm. Only the upper triangle is computed, so a is doubled
    outside the diagonal blocks. `products` maps (..., S, features) and (..., S', features) to (..., S, S').
    """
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
