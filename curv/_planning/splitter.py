"""Splits a batch into pieces that each fit in the memory budget."""

import math
from bisect import bisect_left
from dataclasses import dataclass
from itertools import pairwise

from curv._budget import Budget
from curv._planning.additive import is_additive
from curv._planning.footprint import width_of
from curv._planning.speed_split import CheckedPiece, split_for_speed
from curv._workload import Batch, Workload


@dataclass(frozen=True)
class Demand:
    """The memory that a computation needs during one pass, in bytes."""

    held: float  # independent of the number of examples
    each: float  # per example of the trial's width
    scratch_each: float = 0  # per example, to form its rows densely, which is done in chunks
    scratch_most: float = math.inf  # the limit for one such chunk

    def of(self, examples: int, stretch: float = 1) -> float:
        """Total bytes for a pass over `examples` that are `stretch` times as wide as the trial's."""
        return self.held + examples * stretch * self.each + min(examples * self.scratch_each, self.scratch_most)


class Splitter:
    """Splits batches to fit the budget, if `is_additive` allows it. `width` is the trial's `width_of`."""

    def __init__(self, workload: Workload, budget: Budget, width: float) -> None:
        self._workload, self._budget, self._width = workload, budget, width
        self._additive: bool | None = None
        self._splits_for_speed = True

    def may_split(self, batch: Batch) -> bool:
        """Whether splitting leaves the result unchanged. Tested once, on the first batch of four or more examples."""
        if batch.size < 4:
            return False
        if self._additive is None:
            self._additive = is_additive(self._workload, self._budget, batch)
        return self._additive

    def pieces(self, batch: Batch, demand: Demand, preferred: float = math.inf) -> list[Batch]:
        """The fewest equal pieces that fit, each of at most `preferred` examples if the batch may be split.

        Raises `MemoryLimitError` if no split fits.
        """
        size, stretch = batch.size, width_of(batch) / self._width

        def too_many(examples: int) -> bool:
            return not self._budget.fits(demand.of(examples, stretch))

        if size <= preferred and not too_many(size):
            return [batch]
        fewest = min(size, 2 + size % 2)
        self._budget.require(
            demand.of(fewest, stretch), f"A pass over {fewest} examples", "Choose fewer `params`, pass shorter examples"
        )
        if not self.may_split(batch):
            self._budget.require(
                demand.of(size, stretch),
                f"A pass over {size} examples, which this model or loss does not let us split,",
                "Pass smaller batches",
            )
            return [batch]
        fitting = bisect_left(range(1, size + 1), True, key=too_many)
        return even_pieces(batch, math.ceil(size / int(max(2, min(fitting, preferred)))))

    def fast_pieces(self, batch: Batch, demand: Demand, fastest: float) -> list[CheckedPiece]:
        """Like `pieces`, but also splits a batch that fits into pieces of `fastest` examples, which are verified."""
        if batch.size <= fastest or batch.is_packed:
            return list(map(CheckedPiece, self.pieces(batch, demand)))
        if not self._budget.fits(demand.of(batch.size, width_of(batch) / self._width)):
            return list(map(CheckedPiece, self.pieces(batch, demand, fastest)))
        spans = _piece_spans(batch.size, math.ceil(batch.size / int(fastest)))
        if self._splits_for_speed and (pieces := split_for_speed(self._workload, self._budget, batch, spans)):
            return pieces
        self.stop_splitting_for_speed()
        return [CheckedPiece(batch)]

    def stop_splitting_for_speed(self) -> None:
        """From now on, batches are split only to fit in memory."""
        self._splits_for_speed = False


def even_pieces(batch: Batch, count: int) -> list[Batch]:
    """Splits into at most `count` pieces. None has a single example, whose batch axis `squeeze()` would drop."""
    return list(map(batch.select, _piece_spans(batch.size, count)))


def _piece_spans(size: int, count: int) -> list[slice]:
    """The first piece is the longest, because it is the one that gets the self-check."""
    count = max(1, min(count, size // 2))
    return [slice(*ends) for ends in pairwise(math.ceil(k * size / count) for k in range(count + 1))]
