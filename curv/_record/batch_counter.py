"""Finds batches that went through a layer in train mode between training steps, from a count of its batches."""

import statistics
from collections import deque
from typing import NamedTuple

from torch import Tensor

from curv import _torch
from curv._logs.loop_records import Evaluation
from curv._record.mode_layers import ModeLayer
from curv._record.transfers import Number, Transfers
from curv._torch.loop_calls import batch_counter

_FIRST_INTERVALS = 9  # from which the usual counts are taken
_MOST_FOUND = 4
_LEAST_WITH_GRAPH = 3  # steps' worth of extra batches; fewer may be a loss term that is computed only now and then


class _Reading(NamedTuple):
    step: int  # the first one that had not finished
    passes: int  # backward passes so far
    other_steps: int  # of other optimizers so far
    batches: Number
    writes: int  # to the counter; loading a checkpoint is one write, however far it moves the count
    nodes: int  # that autograd has made so far


class _Interval(NamedTuple):
    step: int
    steps: int
    passes: int
    batches: float
    nodes: int
    is_comparable: bool  # False if the counter was set, or another optimizer has trained the model meanwhile


class BatchCounter:
    """Compares a layer's batches with the number that it usually has for each backward pass.

    A BatchNorm counts them itself, in `num_batches_tracked`. For another layer, a hook must add to `calls`.
    """

    def __init__(self, layer: ModeLayer, transfers: Transfers) -> None:
        self._layer, self._transfers = layer, transfers
        self._counter: Tensor | None = None  # kept, since the model may be gone when the run ends
        self._waiting = deque[_Reading]()
        self._last: _Reading | None = None
        self._first: list[_Interval] = []
        self._usual: tuple[float, float, float] | None = None  # batches and nodes for each pass, and passes a step
        self._suspected: Evaluation | None = None  # until the count is back to normal
        self._was_usual = True
        self.found: list[Evaluation] = []
        self.calls = 0

    @property
    def is_regular(self) -> bool:
        return self._usual is not None

    @property
    def is_useless(self) -> bool:
        return len(self.found) >= _MOST_FOUND or (len(self._first) >= _FIRST_INTERVALS and not self.is_regular)

    def read(self, step: int, passes: int, other_steps: int) -> None:
        if self._layer.is_norm and (module := self._layer.module()) is not None:
            self._counter = batch_counter(module)
        if not self.is_useless:
            batches = self._transfers.number(self.calls if self._counter is None else self._counter)
            writes = self.calls if self._counter is None else _torch.version_of(self._counter)
            self._waiting.append(_Reading(step, passes, other_steps, batches, writes, _torch.sequence_number()))
        while self._waiting and self._waiting[0].step <= step - self._transfers.delay:
            self._take(self._waiting.popleft())

    def finish(self, step: int, passes: int, other_steps: int) -> None:
        """A model that ends in eval mode may have had its statistics refreshed on purpose after the last step."""
        if (module := self._layer.module()) is None or module.training:
            self.read(step + 1, passes, other_steps)
        while self._waiting:
            self._take(self._waiting.popleft())
        self._confirm()

    def _take(self, reading: _Reading) -> None:
        last, self._last = self._last, reading
        if last is None:
            return
        passes, batches = reading.passes - last.passes, float(reading.batches) - float(last.batches)
        is_comparable = 0 <= batches <= reading.writes - last.writes
        is_comparable &= reading.other_steps - last.other_steps <= passes + 4
        steps, nodes = reading.step - last.step, reading.nodes - last.nodes
        interval = _Interval(reading.step - 1, steps, passes, batches, nodes, is_comparable)
        if self._usual:
            self._judge(interval, *self._usual)
        elif passes and len(self._first) < _FIRST_INTERVALS:
            self._first.append(interval)
            if len(self._first) == _FIRST_INTERVALS:
                self._learn()

    def _learn(self) -> None:
        counts = [each.batches / each.passes if each.is_comparable else 0 for each in self._first]
        if (batches := statistics.median(counts)) > 0 and counts.count(batches) >= 2 * len(counts) / 3:
            nodes = statistics.median(each.nodes / each.passes for each in self._first)
            self._usual = batches, nodes, statistics.median(each.passes for each in self._first)
            for interval in self._first:
                self._judge(interval, *self._usual)

    def _judge(self, interval: _Interval, batches: float, nodes: float, passes: float) -> None:
        extra = interval.batches - batches * interval.passes
        if interval.is_comparable and extra <= 0:
            self._confirm()
        has_no_graph = interval.nodes - nodes * interval.passes < 0.25 * nodes * extra / batches
        is_many = extra >= _LEAST_WITH_GRAPH * batches * passes * interval.steps
        self._suspected = None
        if interval.is_comparable and extra >= 1 and self._was_usual and (has_no_graph or is_many):
            self._suspected = Evaluation(interval.step, self._layer.name, self._layer.is_norm, round(extra))
        self._was_usual = extra <= 0

    def _confirm(self) -> None:
        if self._suspected:
            self.found.append(self._suspected)
        self._suspected = None
