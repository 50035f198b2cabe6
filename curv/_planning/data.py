"""Reads the user's batches, and keeps in memory those that are needed again."""

import math
import zlib
from collections.abc import Iterator
from itertools import chain, zip_longest
from typing import Any

import torch
from torch import Tensor

from curv._budget import Budget
from curv._errors import CurvError, attempt
from curv._planning.footprint import width_of
from curv._state.random_state import RandomState
from curv._tree import strided_parts, tensors_in
from curv._workload import Batch, Workload

_CPU = torch.device("cpu")
_SMALL_DATA = 2**26  # data up to this many bytes is held in memory instead of being read again


class Data:
    """One pass over a batch or an iterable of batches. Iterating yields the `held` batches, then the unread ones.

    Read it only inside the workload's `with` block. `name` is the argument's, for errors.
    """

    def __init__(self, workload: Workload, data: Any, budget: Budget, name: str = "data") -> None:
        self._workload, self._budget, self._name = workload, budget, name
        self._data: Any = [workload.batch(data)] if workload.is_batch(data) else data
        self._unread = self._read()
        self.held: list[Batch] = []
        self._last_is_uncopied = False  # whether `held[-1]` still uses the loader's tensors
        self.nbytes = 0  # of the copies in `held`
        self.count = self.examples = self.largest_batch = 0  # batches and examples read so far
        self.widest: Batch | None = None  # the batch with the longest examples, to run the trial on

    def _read(self) -> Iterator[Batch]:
        return self._workload.batches(self._data, self._name)

    def read_ahead(self, examples: float = math.inf) -> Iterator[Batch]:
        """Reads batches into `held` and yields each, until `examples` examples have been read or the data ends."""
        while self.examples < examples:
            if self._last_is_uncopied and self._may_change():
                self._copy_last()
            batch = next(self._unread, None)
            self._last_is_uncopied = batch is not None
            if batch is None:
                return
            self.count, self.examples = self.count + 1, self.examples + batch.size
            self.largest_batch = max(self.largest_batch, batch.size)
            self.held.append(batch)
            if self.widest is None or (width_of(batch), batch.size) > (width_of(self.widest), self.widest.size):
                self.widest = batch
            yield batch

    def hold(self, examples: float = math.inf) -> None:
        """Runs `read_ahead` to its end."""
        for _ in self.read_ahead(examples):
            pass

    def _may_change(self) -> bool:
        """Whether held batches must be copied: a loader may reuse its tensors for the next batch."""
        return not isinstance(self._data, list)

    def _copy_last(self) -> None:
        batch = self.held[-1]
        self.nbytes += sum(tensor.nbytes for tensor in _tensors(batch))
        self._make_room()
        copy = batch.copied_to(next((tensor.device for tensor in _tensors(batch)), _CPU))
        if self.held:  # unless they were dropped to make room
            self.held[-1] = copy
        if self.widest is batch:
            self.widest = copy

    def _make_room(self) -> None:
        self._budget.require(self.nbytes, "Holding the data", "Pass fewer examples")

    @property
    def estimated_examples(self) -> int | None:
        """An estimate of the total number of examples, or None if the data has no `len`."""
        with attempt():  # a stream has no length, nor has a DataLoader over one
            return len(self._data) * self.examples // max(1, self.count)
        return None

    @property
    def total_over_read(self) -> float:
        """A lower estimate of the total number of examples over the number read so far. At least 1."""
        return max(1, ((self.estimated_examples or 0) - self.largest_batch) / self.examples)

    def __iter__(self) -> Iterator[Batch]:
        return chain(self.held, self._unread)


class RepeatedData(Data):
    """Data that yields the same batches each time it is iterated.

    A single batch, an iterator and small data are held in memory. A larger loader is read again from the same random
    state, which repeats PyTorch's shuffling and augmentation. Checksums confirm that the batches are the same.
    """

    def __init__(self, workload: Workload, data: Any, budget: Budget, name: str = "data") -> None:
        self._random = RandomState(_CPU)
        self._checksums: list[int] = []  # empty while all batches are held
        super().__init__(workload, data, budget, name)
        self.hold()
        if self._checksums:
            self.nbytes = 0
        else:
            self._data = None

    def _may_change(self) -> bool:
        return True  # the user may overwrite it between passes

    def _make_room(self) -> None:
        if self.count == 1 or isinstance(self._data, Iterator):
            self._budget.require(self.nbytes, "Holding the data", "Pass a DataLoader that repeats smaller batches")
        elif self.nbytes > _SMALL_DATA or not self._budget.fits(4 * self.nbytes):
            self._checksums += map(checksum_of, self.held)
            self.held.clear()

    def _read(self) -> Iterator[Batch]:
        """Gives the loader its own random state, so that the model's draws between batches do not change the data."""
        batches, random = super()._read(), self._random
        while True:
            with random.replayed():
                batch, random = next(batches, None), RandomState(_CPU)
            if batch is None:
                return
            yield batch

    def __iter__(self) -> Iterator[Batch]:
        yield from self.held
        for batch, expected in zip_longest(self._read(), self._checksums) if self._checksums else ():
            if batch is None or checksum_of(batch) != expected:
                raise CurvError(
                    "The data gave other batches than on its first pass, so the matrix would change between products. "
                    "Turn off its shuffling and augmentation, or pass `iter(loader)` to hold one pass in memory."
                )
            yield batch


def _tensors(batch: Batch) -> list[Tensor]:
    return [part for tensor in tensors_in((batch.inputs, batch.targets)) for part in strided_parts(tensor)]


def checksum_of(batch: Batch) -> int:
    checksum = 0
    for tensor in _tensors(batch):
        flat = tensor.detach().cpu().flatten().clone(memory_format=torch.contiguous_format)
        checksum = zlib.crc32(flat.view(torch.uint8).numpy().data, checksum)
    return checksum
