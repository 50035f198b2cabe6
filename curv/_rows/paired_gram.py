"""Gram matrices of factored rows, computed from inner products between positions without forming the rows.

Each function adds its result to `gram`, (k, n, k', n'), and uses a workspace of about `numbers` elements.
"""

from collections.abc import Sequence
from itertools import combinations_with_replacement, permutations, product
from math import gcd, inf

import torch
from torch import Tensor

from curv._rows import pairs
from curv._rows.factor import inner_products
from curv._rows.spans import spans
from curv._rows.terms import OuterTerm

_FEWEST_POSITIONS = 16  # with fewer, the matrix products of `add_shared_pairs` are too thin to be fast
_CACHE_CHUNK = 2**14  # elements of one row's backprops that are processed at once, to fit the CPU's cache
_PARTIAL_SUMS = 64  # a low-precision sum is split into this many, so that it keeps its small terms


def add_pairs(terms: Sequence[tuple[OuterTerm, OuterTerm]], gram: Tensor, symmetric: bool, numbers: int) -> None:
    """Add the inner products of each pair of terms. With `symmetric`, one triangle is computed and mirrored."""
    side = int((numbers / 4 / terms[0][0].layout[0]) ** 0.5)
    positions = (sum(term.positions for term in set(each)) for each in zip(*terms, strict=True))
    sides = zip(gram.shape[::2], gram.shape[1::2], positions, strict=True)
    for first, second in product(*(spans(examples, side // (stacks * count)) for stacks, examples, count in sides)):
        if symmetric and second.start < first.start:
            _mirror(gram, second, first)
            continue
        for a, b in terms:
            gram[:, first, :, second] += pairs.all_pairs(a.take(examples=first), b.take(examples=second), gram.dtype)


def shared_cost(terms: Sequence[OuterTerm], stacks: int, examples: int) -> float:
    """The estimated cost of `add_shared_pairs`, in multiplications of a large matrix product."""
    cost = (stacks * examples) ** 2 * sum(pairs.cost(a, b) for a, b in permutations(terms, 2)) / 2
    for term in terms:
        if term.positions < _FEWEST_POSITIONS or term.layout[0] > 1:
            return inf
        mixing = stacks * term.backprops.width * (term.positions + 8 * stacks)
        cost += (
            examples * (examples + 1) / 2 * term.positions * (mixing + 2 * term.positions * term.inputs.stored_width)
        )
    return cost


def add_shared_pairs(terms: Sequence[OuterTerm], gram: Tensor, dtype: torch.dtype, numbers: int) -> None:
    """Add the terms' own Gram matrix. All k stacks share their inputs, so it costs 1/k of `add_pairs`."""
    for term in terms:
        each = spans(gram.shape[1], int((numbers / 4) ** 0.5) // term.positions)
        for (first, a), (second, b) in combinations_with_replacement([(s, term.take(examples=s)) for s in each], 2):
            _add_shared(a, b, gram[:, first, :, second], dtype, numbers)
            if a is not b:
                _mirror(gram, first, second)
    if len(terms) > 1:
        add_pairs(list(permutations(terms, 2)), gram, True, numbers)


def _add_shared(first: OuterTerm, second: OuterTerm, gram: Tensor, dtype: torch.dtype, numbers: int) -> None:
    """For inputs A and backprops B, ⟨BᵢAᵢᵀ, BⱼAⱼᵀ⟩ = ⟨Bᵢ, BⱼAⱼᵀAᵢ⟩, and BⱼAⱼᵀAᵢ is reused for all of i's stacks."""
    stacks, examples, _, others = gram.shape
    positions, is_own = first.positions, first is second
    one, other = (term.inputs.matrices(dtype)[0, :, 0].transpose(0, 1).flatten(1) for term in (first, second))
    overlaps = inner_products(one, other, dtype).split(positions, 1)
    products = gram.new_zeros(others, examples, stacks, stacks)
    width = max(16, min(_CACHE_CHUNK, numbers // (4 * stacks * examples)) // positions)
    chunks = (term.backprops.matrices()[:, :, 0].mT.split(width, 3) for term in (first, second))
    for mine, theirs in zip(*chunks, strict=True):
        mine = mine.to(dtype).contiguous()
        theirs = mine if is_own else theirs.to(dtype).contiguous()
        parts = gcd(mine[0, 0].numel(), _PARTIAL_SUMS) if dtype != gram.dtype else 1
        for index, overlap in enumerate(overlaps):
            count = index + 1 if is_own else examples
            mixed = overlap[: count * positions].expand(stacks, -1, -1).bmm(theirs[:, index])
            left, right = (each.view(stacks, count * parts, -1).transpose(0, 1) for each in (mine[:, :count], mixed))
            products[index, :count] += (left @ right.mT).unflatten(0, (count, parts)).sum(1)
    if is_own:
        products.diagonal().mul_(0.5)
        products = products + products.permute(1, 0, 3, 2)
    gram += products.permute(2, 1, 3, 0)


def _mirror(gram: Tensor, first: slice, second: slice) -> None:
    gram[:, second, :, first] = gram[:, first, :, second].permute(2, 3, 0, 1)
