"""Inner products of outer terms without forming their rows: ⟨Σ l⊗r, Σ l'⊗r'⟩ = Σ ⟨l, l'⟩⟨r, r'⟩."""

from math import gcd, inf

import torch
from torch import Tensor

from curv._rows.factor import Factor, inner_products
from curv._rows.terms import OuterTerm

_FEWEST_POSITIONS = 16  # with fewer, the products in `shared_pairs` are too thin to be quick
_PARTS = 64  # of a sum over those, which in one piece would lose its small terms
_COLUMNS = 2**14  # positions times backprops in one step of it, which then stays in the CPU's cache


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


def shared_cost(term: OuterTerm, stacks: int) -> float:
    """What `shared_pairs` takes for one pair of examples, in multiplications of a large matrix product."""
    if term.positions < _FEWEST_POSITIONS or term.layout[0] > 1:
        return inf
    mixing = stacks * term.backprops.width * (term.positions + 8 * stacks)
    return term.positions * (mixing + 2 * term.positions * term.inputs.stored_width)


def shared_pairs(first: OuterTerm, second: OuterTerm, dtype: torch.dtype, into: Tensor) -> None:
    """Adds `all_pairs` for two spans of one term's examples, at a k-th of the cost, as all stacks share the inputs.

    With C = AᵢᵀAⱼ for the inputs of examples i and j, ⟨BᵢAᵢᵀ, BⱼAⱼᵀ⟩ = ⟨Bᵢ, BⱼCᵀ⟩, and BⱼCᵀ serves all of i's stacks.
    """
    stacks, examples, _, others = into.shape
    positions, is_own = first.positions, first is second
    one, other = (term.inputs.matrices(dtype)[0, :, 0].transpose(0, 1).flatten(1) for term in (first, second))
    overlaps = inner_products(one, other, dtype).split(positions, 1)
    products = into.new_zeros(others, examples, stacks, stacks)
    chunks = (
        term.backprops.matrices()[:, :, 0].mT.split(max(64, _COLUMNS // positions), 3) for term in (first, second)
    )
    for mine, theirs in zip(*chunks, strict=True):
        mine = mine.to(dtype).contiguous()
        theirs = mine if is_own else theirs.to(dtype).contiguous()
        parts = gcd(mine[0, 0].numel(), _PARTS)
        for index, overlap in enumerate(overlaps):
            count = index + 1 if is_own else examples
            mixed = overlap[: count * positions].expand(stacks, -1, -1).bmm(theirs[:, index])
            left, right = (each.view(stacks, count * parts, -1).transpose(0, 1) for each in (mine[:, :count], mixed))
            products[index, :count] += (left @ right.mT).unflatten(0, (count, parts)).sum(1)
    if is_own:
        products.diagonal().mul_(0.5)
        products = products + products.permute(1, 0, 3, 2)
    into += products.permute(2, 1, 3, 0)
