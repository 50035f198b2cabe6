"""`rows @ rows.mT` at about half the cost, by computing one triangle. torch has no such kernel (BLAS's syrk)."""

from collections.abc import Iterable, Iterator
from itertools import chain
from math import gcd

from torch import Tensor

_PARTS, _LONG = 8, 64  # rows this many times longer than their number are multiplied in parts


def upper_bands(rows: Tensor) -> Iterator[Tensor]:
    """Horizontal bands of `rows @ rows.mT`, each from the diagonal to the last column."""
    count = rows.shape[-2]
    step = min(256, max(32, 16 * -(-count // 64)))
    return (rows[..., start : start + step, :] @ rows[..., start:, :].mT for start in range(0, count, step))


def mirrored(bands: Iterable[Tensor]) -> Tensor:
    """Assemble the symmetric matrix from its `upper_bands`."""
    first = next(bands := iter(bands))
    step, count = first.shape[-2:]
    matrix = first.new_empty(*first.shape[:-2], count, count)
    for start, band in zip(range(0, count, step), chain([first], bands), strict=True):
        matrix[..., start:, start : start + step] = band.mT
        matrix[..., start : start + step, start:] = band
    return matrix


def own_products(rows: Tensor) -> Tensor:
    """`rows @ rows.mT`, from (..., m, length) to (..., m, m)."""
    count, length = rows.shape[-2:]
    if length < _LONG * count or length < 2**12:
        return mirrored(upper_bands(rows))
    # A product with a small result uses few threads. Splitting the long axis into a batch uses them all.
    parts = rows.unflatten(-1, (gcd(length, _PARTS), -1)).movedim(-2, 0)
    return mirrored(band.sum(0) for band in upper_bands(parts))
