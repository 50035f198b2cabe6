"""`rows @ rows.mT` at little over half its cost. torch has no symmetric product, so we take it band by band."""

from collections.abc import Iterable, Iterator
from itertools import chain

from torch import Tensor


def upper_bands(rows: Tensor) -> Iterator[Tensor]:
    """The horizontal bands of `rows @ rows.mT`, each from the diagonal on."""
    count = rows.shape[-2]
    step = min(256, max(32, -(-count // 2)))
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
    return mirrored(upper_bands(rows))
