"""Finds whether a loss's targets are one of the model's inputs, moved along an axis, as in next-token prediction."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

_MOST_EXAMPLES, _MOST_FEATURES, _LONGEST, _FURTHEST = 16, 16, 1 << 14, 32
_FEWEST_MATCHES = 24
_MATCHING, _IDENTICAL = 0.8, 0.99  # some inputs may be padding, or replaced at random
_ORDERS = (0, 1, 2), (1, 0, 2), (0, 2, 1)  # that put the examples first, time second and the features last


class Shift(NamedTuple):
    """The target at time t is the input at t + `steps`.

    `order` is the permutation of the input's axes for `as_sequences`. Each row of `matches` has an example, a time,
    and the flat index of the target there, which is in the loss and equal to that input."""

    steps: int
    order: tuple[int, int, int]
    matches: np.ndarray


def as_sequences(array: np.ndarray, order: tuple[int, int, int]) -> np.ndarray:
    """As (examples, time, features). A vector is one sequence."""
    array = array[None] if array.ndim == 1 else array
    return array.reshape(*array.shape[:2], -1).transpose(order)


def find_shifts(inputs: np.ndarray, targets: np.ndarray, is_used: np.ndarray, is_same_memory: bool) -> Iterator[Shift]:
    """Yields the smallest shift for each reading of the axes. `is_used` marks the targets that are in the loss."""
    is_ids = inputs.dtype.kind in "iu"
    if is_ids != (targets.dtype.kind in "iu"):
        return
    for order in _ORDERS:
        sequences = as_sequences(inputs, order)
        examples, length, _ = sequences.shape
        for places in _target_layouts(targets.shape, examples, length) if 2 < length <= _LONGEST else ():
            places = places[:_MOST_EXAMPLES, :, 0]
            given = sequences[:_MOST_EXAMPLES, :, :_MOST_FEATURES]
            wanted, used = targets.reshape(-1)[places], is_used.reshape(-1)[places]
            for steps in range(0 if is_ids else 1, min(length // 2, _FURTHEST) + 1):
                if (matched := _matches(given, wanted, used, steps)) is None:
                    continue
                # A padded copy of the input is moved too, but then the last target is among the inputs.
                is_tail = is_same_memory and wanted.shape[1] + steps == length
                if is_ids or is_tail or matched.shape[1] < wanted.shape[1] or not matched[:, -1].any():
                    example, time = matched.nonzero()
                    yield Shift(steps, order, np.stack([example, time, places[example, time]], 1))
                break


def _target_layouts(shape: tuple[int, ...], examples: int, length: int) -> Iterator[np.ndarray]:
    """Yields the targets' flat indices as (examples, time, features), also where examples and time were flattened."""
    places = np.arange(np.prod(shape)).reshape(shape)
    layouts = [as_sequences(places, order) for order in _ORDERS] if len(shape) > 1 else []
    if len(shape) in (1, 2) and shape[0] % examples == 0:
        rows = places.reshape(shape[0], -1)
        layouts += [rows.reshape(examples, -1, rows.shape[1]), rows.reshape(-1, examples, rows.shape[1]).swapaxes(0, 1)]
    yield from (each for each in layouts if len(each) == examples and length / 2 <= each.shape[1] <= length + 1)


def _matches(inputs: np.ndarray, targets: np.ndarray, is_used: np.ndarray, steps: int) -> np.ndarray | None:
    """Where (examples, time) the targets equal a feature of the inputs `steps` later; None if too few do."""
    count = min(targets.shape[1], inputs.shape[1] - steps)
    later, used = inputs[:, steps : steps + count], is_used[:, :count, None]
    equal = (later == targets[:, :count, None]) & used
    # Where the input repeats itself, as padding does, every shift would match.
    is_new = (later != np.roll(inputs, 1, axis=1)[:, steps : steps + count]) & used
    hits, least = (equal & is_new).sum((0, 1)), _MATCHING if steps else _IDENTICAL
    fits = (hits >= _FEWEST_MATCHES) & (hits >= least * is_new.sum((0, 1))) & (equal.sum((0, 1)) >= least * used.sum())
    return equal[:, :, fits.argmax()] if fits.any() else None
