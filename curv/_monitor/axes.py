"""Where the examples lie in a tensor, as one number that also serves batches of other sizes and lengths."""

from collections.abc import Container
from functools import lru_cache
from math import prod

from curv._graph.owners import Owners

SHARED = -1  # beside the axes themselves
_IN_BLOCKS, _IN_TURN = -2, -3  # flattened, from the examples first and from time first


def axis_of(owners: Owners, shape: tuple[int, ...]) -> int:
    """`shape` is that of the positions. The number may be no more than a guess: see `lasts`."""
    axis = owners.axis_in(shape)
    return axis if axis is not None else _IN_BLOCKS if owners.outer == 1 else _IN_TURN


@lru_cache(maxsize=256)  # a loop asks the same for each iteration
def owners_along(axis: int, shape: tuple[int, ...], examples: int) -> Owners | None:
    """For a number from `axis_of`. None if the shape does not allow it."""
    if axis >= 0:
        return Owners(examples, prod(shape[:axis])) if shape[axis : axis + 1] == (examples,) else None
    if not shape or shape[0] % examples:
        return None
    return Owners(examples, 1 if axis == _IN_BLOCKS else shape[0] // examples)


def lasts(axis: int, owners: Owners, shape: tuple[int, ...], flattened: Container[int]) -> bool:
    """Whether `axis` describes these owners, and not just by chance.

    Blocks may be equally long in this batch alone, unless the length of their axis is in `flattened`."""
    found = owners_along(axis, shape, owners.examples)
    is_regular = owners.index is None and found is not None and found.outer == owners.outer
    return is_regular and (axis != _IN_BLOCKS or shape[0] in flattened)
