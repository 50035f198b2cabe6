"""Encodes a tensor's batch axis as one integer, which stays valid for other batch sizes and sequence lengths."""

from collections.abc import Container
from functools import lru_cache
from math import prod

from curv._graph.owners import Owners

SHARED = -1  # the tensor has no batch axis; 0 and up are real axes
_BATCH_MAJOR, _TIME_MAJOR = -2, -3  # the first axis is a flattened (batch, time), or (time, batch)


def axis_of(owners: Owners, shape: tuple[int, ...]) -> int:
    """`shape` is the tensor's without its feature axes. Check the result with `is_reusable` before caching it."""
    axis = owners.axis_in(shape)
    return axis if axis is not None else _BATCH_MAJOR if owners.outer == 1 else _TIME_MAJOR


@lru_cache(maxsize=256)  # a loop asks the same for each iteration
def owners_along(axis: int, shape: tuple[int, ...], examples: int) -> Owners | None:
    """Which example each position belongs to, given a result of `axis_of`. None if the shape does not fit."""
    if axis >= 0:
        return Owners(examples, prod(shape[:axis])) if shape[axis : axis + 1] == (examples,) else None
    if not shape or shape[0] % examples:
        return None
    return Owners(examples, 1 if axis == _BATCH_MAJOR else shape[0] // examples)


def is_reusable(axis: int, owners: Owners, shape: tuple[int, ...], flattened: Container[int]) -> bool:
    """Whether `axis` will also describe other batches.

    A flattened axis may split evenly among the examples by chance, so its length must be in `flattened`.
    """
    found = owners_along(axis, shape, owners.examples)
    is_regular = owners.index is None and found is not None and found.outer == owners.outer
    return is_regular and (axis != _BATCH_MAJOR or shape[0] in flattened)
