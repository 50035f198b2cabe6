"""Reads the user's batches once, and regroups them into steps of any batch size."""

import random
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, count, groupby
from typing import Any

import torch

from curv._budget import Deadline
from curv._errors import InputError
from curv._stats.order import OrderTest
from curv._tree import map_tensors, tensors_in
from curv._workload import Batch, Workload

CPU = torch.device("cpu")
_ORDER_WIDTH = 16
_READING_SHARE = 1 / 3  # of the time, for reading ahead
_FEWEST_HELD_OUT = 32


def _tensors(batch: Batch) -> list[torch.Tensor]:
    return tensors_in((batch.inputs, batch.targets))


def has_examples_first(batch: Batch) -> bool:
    return all(tensor.shape[:1] == (batch.size,) and not tensor.is_sparse for tensor in _tensors(batch))


def looks_sorted(batch: Batch) -> bool:
    """Whether neighbouring examples are alike in the first numbers of any field."""
    for tensor in _tensors(batch) if has_examples_first(batch) else ():
        values = tensor.detach().reshape(batch.size, -1)[:, :_ORDER_WIDTH].real.to(CPU).double()
        order = OrderTest(values.shape[1], CPU)
        order.add(values - values.mean(0))
        if order.looks_sorted():
            return True
    return False


def _layout(batch: Batch) -> object:
    """A key that is equal for batches that can be concatenated, as they differ only along their first axis."""
    if not has_examples_first(batch):
        return object()
    return repr(map_tensors(lambda tensor: (tensor.shape[1:], tensor.dtype), (batch.inputs, batch.targets)))  # type: ignore[arg-type, return-value]


def join(batches: list[Batch]) -> Batch:
    first = batches[0]
    if len(batches) == 1:
        return first
    columns = zip(*map(_tensors, batches), strict=True)
    inputs, targets = map_tensors(lambda _: torch.cat(next(columns)), (first.inputs, first.targets))
    return replace(first, inputs=inputs, targets=targets, size=sum(batch.size for batch in batches))


def joined(batches: list[Batch], most: int, deadline: Deadline) -> list[Batch]:
    """Concatenates batches where their shapes allow, up to `most` examples in each result."""
    if len(batches) == 1:
        return batches
    groups: list[list[Batch]] = []
    for _, alike in groupby(deadline.checking(batches), _layout):
        room = 0
        for batch in alike:
            if batch.size > room:
                groups.append([])
                room = most
            groups[-1].append(batch)
            room -= batch.size
    return [join(group) for group in deadline.checking(groups)]


def regrouped(batches: Iterator[Batch], size: int, can_split: bool) -> Iterator[list[Batch]]:
    """The batches of each step: `size` examples exactly if `can_split`, or else the nearest in whole batches."""
    step: list[Batch] = []
    missing = size
    for batch in batches:
        start = 0
        while start < batch.size:
            taken = min(missing, batch.size - start) if can_split else batch.size
            step.append(batch if taken == batch.size else batch.select(slice(start, start + taken)))
            start, missing = start + taken, missing - taken
            if missing <= (0 if can_split else taken // 2):
                yield step
                step, missing = [], size
    if step:
        yield step


class BatchCache:
    """Keeps the batches on the CPU, up to `room` bytes, so that all branches see the same examples."""

    def __init__(self, workload: Workload, data: Any, room: float, deadline: Deadline, name: str = "data") -> None:
        self._workload, self._data, self._room, self._deadline = workload, data, room, deadline
        self._unread = workload.batches(data)
        self._kept: list[Batch] = []
        self._held_out = 0  # batches at the start of `_kept`
        self._overflowed = self._ended = False
        self.can_split = False  # whether the loss runs on a part of a batch
        if not self._keep_next():
            raise InputError(f"`{name}` has no batch. If it is an iterator, it may have been used up.")
        self.first = self._kept[0]

    @property
    def total(self) -> int | None:
        """The number of examples that branches train on, once all have been read and kept."""
        return sum(batch.size for batch in self._kept[self._held_out :]) if self._ended else None

    @property
    def has_held_out(self) -> bool:
        return self._held_out > 0

    def _keep_next(self) -> bool:
        if self._overflowed or self._ended:
            return False
        if (batch := next(self._unread, None)) is None:
            self._ended = True
            return False
        self._kept.append(batch.copied_to(CPU))  # a loader may use its buffers again
        self._room -= sum(tensor.numel() * tensor.element_size() for tensor in _tensors(batch))
        self._overflowed = self._room < 0
        return True

    def read_ahead(self, examples: int) -> int | None:
        """Read that many examples, if they exist and fit. Returns how many it got if the time ran out, else None."""
        read = sum(batch.size for batch in self._kept)
        while read < examples and not (self._overflowed or self._ended):
            if self._deadline.has_used(_READING_SHARE):
                return read
            if self._keep_next():
                read += self._kept[-1].size
        return None

    def first_examples(self, examples: int) -> list[Batch]:
        """About that many of those that were read ahead."""
        return next(regrouped(iter(self._kept), examples, self.can_split))

    def hold_out(self, examples: int, size: int) -> list[Batch]:
        """About that many of the examples that were read ahead, and at most a fifth of all. Branches skip them.

        If that leaves too few for them or for steps of `size`, they are drawn from the examples that branches train on.
        """
        read = sum(batch.size for batch in self._kept)
        if self._ended and (read < max(5 * _FEWEST_HELD_OUT, 2 * size) or (len(self._kept) < 2 and not self.can_split)):
            return next(regrouped(self._epoch(0), examples, self.can_split))
        chosen = self.first_examples(min(examples, read // (5 if self._ended else 2)) or 1)
        if rest := self._kept[len(chosen) - 1].size - chosen[-1].size:
            whole = self._kept[len(chosen) - 1]
            self._kept[len(chosen) - 1 : len(chosen)] = chosen[-1], whole.select(slice(whole.size - rest, None))
        self._held_out = min(len(chosen), len(self._kept) - 1)
        return chosen

    def batches(self) -> Iterator[Batch]:
        """An endless stream, which is the same each time. It raises `OutOfTime` at the deadline."""
        return self._deadline.checking(self._stream())

    def _stream(self) -> Iterator[Batch]:
        if self.has_held_out or not self._ended:
            for index in count(self._held_out):
                if index == len(self._kept) and not self._keep_next():
                    break
                yield self._kept[index]
        while self._overflowed and (batch := next(self._unread, None) or self._reread()):
            yield batch
        yield from chain.from_iterable(map(self._epoch, count(1)))

    def _reread(self) -> Batch | None:
        self._unread = self._workload.batches(self._data)
        return next(self._unread, None)

    def _epoch(self, number: int) -> Iterator[Batch]:
        kept, generator = self._kept[self._held_out :], torch.Generator(CPU).manual_seed(number)
        for batch in random.Random(number).sample(kept, len(kept)):
            yield batch.select(torch.randperm(batch.size, generator=generator, device=CPU)) if self.can_split else batch
