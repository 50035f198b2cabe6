"""`rows @ rows.mT` at little over half its cost. torch has no symmetric product, so we take it band by band."""

from collections.abc import Iterable, Iterator
from itertools import chain
from math import gcd

from torch import Tensor

_PARTS, _LONG = 8, 64  # rows this many times longer than their number are multiplied in parts


def upper_bands(rows: Tensor) -> Iterator[Tensor]:
    """The horizontal bands of `rows @ rows.mT`, each from the diagonal on."""
    count = rows.shape[-2]
    step = min(256, max(32, 16 * -(-count // 32)))
    return (rows[..., start : start + step, :] @ rows[..., start:, :].mT for start in range(0, count, step))


def mirrored(bands: Iterable[Tensor]) -> Tensor:
    """The symmetric matrix that has these upper bands."""
    first = next(bands := iter(bands))
    step, count = first.shape[-2:]
    matrix = first.new_empty(*first.shape[:-2], count, count)
    for start, band in zip(range(0, count, step), chain([first], bands), strict=True):
        matrix[..., start:, start : start + step] = band.mT
        matrix[..., start : start + step, start:] = band
    return matrix


def own_products(rows: Tensor) -> Tensor:
    """`rows @ rows.mT`."""
    count, length = rows.shape[-2:]
    if length < _LONG * count or length < 2**12:
        return mirrored(upper_bands(rows))
    # One small result keeps few threads busy, and a batch of them all.
    parts = rows.unflatten(-1, (gcd(length, _PARTS), -1)).movedim(-2, 0)
    return mirrored(band.sum(0) for band in upper_bands(parts))
