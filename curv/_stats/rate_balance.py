"""Weighs the loss that gradient noise adds, N, against the progress P = −dL / d ln t.

A higher learning rate gets further along the same path, which gains P for each factor of e, and costs in proportion
to N. The best rate is near the one at which the two balance. The time t is the sum of the rates so far.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

TESTED_OPTIMIZERS = "SGD", "Adam", "AdamW", "RMSprop", "Adadelta", "Adagrad", "Muon"
FIRST_READING = 20  # of the earlier steps, only the first is read, for the initial weights
LEAST_FACTOR, MOST_FACTOR = 1 / 4, 16
_START, _LATE_START, _FEWEST_BLOCKS = 1 / 8, 1 / 3, 4
# These were fitted to sweeps; benchmarks/rate.py scores them on other tasks.
_BALANCE, _POWER = 1.2, 0.7
_DECAY_ALLOWS = 2.0
_MOST_PROGRESS, _LEAST_KEPT = 0.2, 0.25  # of the loss, and of the progress
_USUAL_SHARE, _LEAST_SHARE, _SHARE_POWER = 0.07, 0.004, 0.75
_MOST_CHANGE, _CHANGE_POWER, _LATE_POWER = 20, 0.6, 4
_FITTED_STEPS, _STEPS_POWER = (300, 10_000), 1 / 3
_WIDEST_GAP = 1000  # between readings

_COUNT, _LOSS, _RATE, _PAIRS, _SCATTER, _READINGS, _NOISE, _NOISE_IN_SCALES, _SQUARED_WEIGHTS = _COLUMNS = range(9)
_EDGES = np.unique(np.ceil(2 ** (np.arange(8 * 40) / 8)) - 1)  # each block's first step
_BLOCKS, _FIRST_STEPS = len(_EDGES), frozenset(map(int, _EDGES))


def is_read(step: int) -> bool:
    """Whether to read N at this step, so that each of a `RunProfile`'s blocks has a reading."""
    return not 0 < step < FIRST_READING and (step in _FIRST_STEPS or step % _WIDEST_GAP == 0)


class Balance(NamedTuple):
    """N and P over the steps `first` to `last`."""

    noise: float
    cost: float  # from `_noise_cost`
    progress: float
    progress_error: float  # its standard error
    loss: float  # its mean
    first: int
    last: int
    is_steepening: bool  # whether P is higher in the later of those steps

    @property
    def factor(self) -> float:
        """What to multiply the learning rate by, if N > 0."""
        return self.factor_at(0)

    def factor_at(self, errors: float) -> float:
        """The same, if P is higher by this many standard errors."""
        # The true P is positive, so a small one was more likely measured too low than too high.
        progress = max(self.progress + errors * self.progress_error, 0) + self.progress_error / 2
        if self.loss > 0:  # a loss that falls faster will soon reach zero, though that need not be its floor
            progress = max(min(progress, _MOST_PROGRESS * self.loss), _LEAST_KEPT * progress)
        return min(max((_BALANCE * progress / self.cost) ** _POWER, LEAST_FACTOR), MOST_FACTOR)

    def within(self, blocks: "Blocks") -> "Blocks":
        """Those of the blocks that it was measured on."""
        return blocks.where((self.first <= blocks.first) & (blocks.first <= self.last))


class Blocks(NamedTuple):
    """Means over blocks of steps, one array element for each block."""

    first: np.ndarray  # its first step
    size: np.ndarray  # its steps that have a loss
    loss: np.ndarray
    variance: np.ndarray  # of one batch's loss
    rate: np.ndarray
    time: np.ndarray  # the sum of the rates up to its middle
    noise: np.ndarray  # NaN without a reading
    noise_in_scales: np.ndarray
    squared_weights: np.ndarray

    def where(self, chosen: np.ndarray | slice) -> "Blocks":
        return Blocks(*(column[chosen] for column in self))

    def mean(self, values: np.ndarray) -> float:
        """Over the steps of the blocks that have a value. NaN if none has."""
        known = ~np.isnan(values)
        return float(values[known] @ self.size[known] / self.size[known].sum()) if known.any() else math.nan

    @property
    def end(self) -> int:
        """The number of steps up to the end of the last block."""
        return int(self.first[-1] + self.size[-1]) if len(self.first) else 0


class RunProfile:
    """A run's losses, rates and readings of N, summed over blocks of steps that grow by 9% each. Its size is fixed.

    >>> profile, steps = RunProfile(), np.arange(1000)
    >>> profile.add_steps(steps, 3 - 0.2 * np.log(steps + 0.5), np.full(1000, 0.01))
    >>> for step in filter(is_read, range(1000)):
    ...     profile.add_noise(step, 0.05)
    >>> balance = profile.balance()
    >>> round(balance.noise, 3), round(balance.progress, 3), balance.factor > 2
    (0.05, 0.2, True)
    """

    def __init__(self) -> None:
        self.sums = np.zeros((_BLOCKS, len(_COLUMNS)))

    @classmethod
    def from_list(cls, rows: list[list[float]]) -> "RunProfile":
        profile = cls()
        profile.sums[: len(rows)] = np.array(rows, dtype=float).reshape(len(rows), len(_COLUMNS))
        if not np.isfinite(profile.sums).all():
            raise ValueError("a sum of losses is not finite")
        return profile

    @property
    def steps(self) -> float:
        """How many have a loss."""
        return self.sums[:, _COUNT].sum()

    def to_list(self) -> list[list[float]]:
        return self.sums[: np.flatnonzero(self.sums.any(1)).max(initial=-1) + 1].tolist()

    def add_steps(self, steps: ArrayLike, losses: ArrayLike, rates: ArrayLike) -> None:
        """Steps count from 0, and ascend. Those with a loss that is not finite are left out."""
        table = np.array([steps, losses, rates], dtype=float)
        kept_steps, kept_losses, kept_rates = table[:, (np.abs(table) < 1e100).all(0)]
        blocks = _block_of(kept_steps)
        for column, values in (_COUNT, None), (_LOSS, kept_losses), (_RATE, kept_rates):
            self.sums[:, column] += np.bincount(blocks, values, _BLOCKS)
        # Successive differences show the batches' variance, whatever the trend.
        for column, values in (_PAIRS, None), (_SCATTER, np.diff(kept_losses) ** 2 / 2):
            self.sums[:, column] += np.bincount(blocks[1:], values, _BLOCKS)

    def add_noise(self, step: int, noise: float, in_scales: float = 0.0, squared_weights: float = 0.0) -> None:
        """One step's reading, from `StepSample.reading`. Of the first step, only the weights count."""
        reading = (noise, in_scales, squared_weights) if step else (0, 0, squared_weights)
        if math.isfinite(sum(reading)):
            self.sums[_block_of(step), _READINGS:] += 1, *reading

    def blocks(self) -> Blocks:
        """Those that have a loss."""
        seen = np.flatnonzero(self.sums[:, _COUNT])
        count, loss, rate, pairs, scatter, readings, *read = self.sums[seen].T
        first, rate = _EDGES[seen], rate / count
        spent = np.diff(first + count, prepend=0) * rate  # steps without a loss count at the next known rate
        with np.errstate(invalid="ignore"):
            time = spent.cumsum() - count * rate / 2
            return Blocks(first, count, loss / count, scatter / pairs, rate, time, *(read / readings))

    def balance(self) -> Balance | None:
        """None if the run has too few steps near its full rate."""
        return balance_of(self.blocks())


def balance_of(blocks: Blocks) -> Balance | None:
    """Over the steps after warm-up and before most of the decay: all but the first eighth of a constant run."""
    if not len(blocks.rate) or not (peak := blocks.rate.max()) > 0:
        return None
    warm = np.argmax(blocks.rate >= 0.9 * peak)
    full = blocks.where(slice(warm, np.flatnonzero(blocks.rate >= 0.999 * blocks.mean(blocks.rate))[-1] + 1))
    used = full.where(full.first >= _START * full.end)
    if len(used.first) < _FEWEST_BLOCKS or not used.time[0] > 0 or math.isnan(noise := used.mean(used.noise)):
        return None
    noise_per_rate = noise / used.mean(used.rate)
    (progress, error), is_steepening = _progress(used, noise_per_rate), False
    if len((late := used.where(used.first >= _LATE_START * used.end)).first) >= _FEWEST_BLOCKS:
        # The later steps measure P less precisely, but they show a loss that has levelled off.
        late_progress, late_error = _progress(late, noise_per_rate)
        is_steepening = bool(late_progress > progress)
        progress = min(progress, max(late_progress, 0) + late_error)
    cost = _noise_cost(noise, used, blocks)
    return Balance(noise, cost, progress, error, used.mean(used.loss), int(used.first[0]), used.end - 1, is_steepening)


def _noise_cost(noise: float, used: Blocks, blocks: Blocks) -> float:
    """What a higher rate costs at the end of the run, in the units of N.

    At too high a rate, N itself stops rising: the norms of the weight matrices adapt to the noise. So the cost also
    counts how much the weights' norm has changed, and the share of N in the scales, which cannot adapt in this way.
    """
    share = max(used.mean(used.noise_in_scales) / noise, 0) if noise > 0 else 0
    share = _USUAL_SHARE if share > 0.999 else share + _LEAST_SHARE  # under FSDP, all parameters are flat
    whole, late = (each.squared_weights[~np.isnan(each.noise)] for each in (blocks, used))
    # Weights that start near zero grow manyfold at any rate. Their later change bounds what counts.
    change = min(_ratio(whole[0], late[-1]), _ratio(late[0], late[-1]) ** _LATE_POWER)
    saturation = change**_CHANGE_POWER * (share / _USUAL_SHARE) ** _SHARE_POWER
    length, decay = np.clip(blocks.end, *_FITTED_STEPS) / 1000, 1 - blocks.rate[-1] / blocks.rate.max()
    return float(noise * saturation / length**_STEPS_POWER / _DECAY_ALLOWS**decay)


def _ratio(first: float, second: float) -> float:
    """The larger over the smaller, up to `_MOST_CHANGE`."""
    less, more = sorted([first, second])
    return more / max(less, more / _MOST_CHANGE) if more > 0 else 1


def _progress(blocks: Blocks, noise_per_rate: float) -> tuple[float, float]:
    """P by least squares, and its standard error. The fall of N as the rate decays is no progress."""
    time = np.log(blocks.time)
    time -= blocks.mean(time)
    spread = blocks.mean(time * time)
    slope = blocks.mean(time * (blocks.loss - noise_per_rate * blocks.rate)) / spread
    return -slope, math.sqrt(blocks.mean(blocks.variance) / (spread * blocks.size.sum()))


def _block_of(steps: ArrayLike) -> np.ndarray:
    return np.searchsorted(_EDGES, steps, side="right") - 1
