"""A model and its data, pinned so that every pass over them computes the same thing."""

import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from curv import _torch
from curv._budget import Budget
from curv._errors import CurvError
from curv._planning.footprint import strided_parts
from curv._workload.batch import Batch, batches_in, is_batch, tensors_in
from curv._workload.rollback import ModelState, RandomState

_CPU = torch.device("cpu")
_SMALL_DATA = 2**26  # bytes that are always held, since reading them again would cost more than it saves


class ModelSnapshot:
    """Parameters, buffers, submodules, plain attributes (train/eval mode too) and the random state, as they are now.

    Values are lent to the user's own Parameter objects, because a loss may hold those (an L2 penalty).
    Frozen parameters that would fill over a quarter of the budget are watched instead of copied.
    """

    def __init__(self, model: nn.Module, device: torch.device, budget: Budget) -> None:
        copy_all = budget.fits(4 * sum(p.nbytes for p in model.parameters()))
        copied = [p for p in model.parameters() if copy_all or p.requires_grad]
        self.nbytes = sum(part.nbytes for tensor in (*copied, *model.buffers()) for part in strided_parts(tensor))
        budget.require(self.nbytes, "A copy of the model", "Freeze the parameters that are not of interest")
        self._values = [(p, p.detach().clone(), p.requires_grad) for p in copied]
        self._watched = [(p, _stamp(p)) for p in model.parameters() if not (copy_all or p.requires_grad)]
        self._modules = nn.ModuleList(model.modules())  # also those that the user later replaces
        self._state = _detached_state(self._modules)
        self._random = RandomState(device)

    @property
    def versions(self) -> list[int]:
        """Autograd refuses a kept graph once these move, although the values that it saved have not."""
        return [_torch.version_of(parameter) for parameter, _, _ in self._values]

    @contextmanager
    def applied(self) -> Iterator[None]:
        if any(_stamp(parameter) != stamp for parameter, stamp in self._watched):
            raise CurvError("A frozen parameter changed after the operator was made. Make a new operator.")
        with ExitStack() as undo:
            undo.enter_context(self._random.replayed())
            for parameter, value, trainable in self._values:
                undo.callback(_assign, parameter, parameter.data, parameter.requires_grad)
                _assign(parameter, value, trainable)
                if hooks := _torch.gradient_hooks(parameter):  # they would clip or mask second derivatives too
                    undo.callback(hooks.update, dict(hooks))
                    hooks.clear()
            undo.callback(ModelState(self._modules).restore)
            self._state.restore()
            yield


def _stamp(tensor: Tensor) -> tuple[int, int]:
    return _torch.version_of(tensor), tensor.data_ptr()


def _assign(parameter: Tensor, value: Tensor, trainable: bool) -> None:
    parameter.data = value
    parameter.requires_grad_(trainable)


def _detached_state(modules: nn.ModuleList) -> ModelState:
    """A state with its own buffers and its own tables of members, which later changes to the model do not reach."""
    found = ModelState(modules)
    try:
        found.lend()
        for attributes in map(vars, modules):
            for table in _torch.MEMBER_TABLES:
                if isinstance(attributes[table], dict):  # not in TorchScript
                    attributes[table] = attributes[table].copy()
        return ModelState(modules)
    finally:
        found.restore()


class DataSnapshot:
    """The same batches at every pass.

    One batch, a one-shot iterator and small data are held. A larger loader is read anew, from the same
    random state, which repeats PyTorch's own shuffling and augmentation; checksums confirm that it did.
    """

    def __init__(self, data: Any, budget: Budget) -> None:
        self._data, self._random = data, RandomState(_CPU)
        self._held: list[Batch] = []
        self._checksums: list[int] = []
        self.nbytes = self.largest_batch = self.count = self.examples = widest = 0
        self.sample: Batch | None = None
        """A few of the longest examples, to plan the memory with."""
        must_hold = is_batch(data) or isinstance(data, Iterator)
        for batch in self._read():
            self.count, self.largest_batch = self.count + 1, max(self.largest_batch, batch.size)
            nbytes, device = sum(tensor.nbytes for tensor in _tensors(batch)), _tensors(batch)[0].device
            self.nbytes, self.examples = self.nbytes + nbytes, self.examples + batch.size
            if nbytes // batch.size > widest:
                widest, self.sample = nbytes // batch.size, batch.select(slice(4)).copied_to(device)
            if must_hold:
                budget.require(self.nbytes, "Holding the data", "Pass a DataLoader that repeats its batches")
            else:
                self._checksums.append(_checksum(batch))
            if must_hold or (self.nbytes <= _SMALL_DATA and budget.fits(4 * self.nbytes)):
                self._held.append(batch.copied_to(device))
            else:
                self._held.clear()
        if len(self._held) == self.count:
            self._data = None
        else:
            self.nbytes = 0

    def _read(self) -> Iterator[Batch]:
        """The loader draws from a stream of its own, however much the model draws between batches."""
        batches, random = batches_in(self._data), self._random
        while True:
            with random.replayed():
                batch, random = next(batches, None), RandomState(_CPU)
            if batch is None:
                return
            yield batch

    def __iter__(self) -> Iterator[Batch]:
        if self._data is None:
            yield from self._held
            return
        expected = iter(self._checksums)
        for batch in self._read():
            if _checksum(batch) != next(expected, None):
                break
            yield batch
        else:
            if next(expected, None) is None:
                return
        raise CurvError(
            "The data gave other batches than on its first pass, so the matrix would change between products. "
            "Turn off its shuffling and augmentation, or pass `iter(loader)` to hold one pass in memory."
        )


def _tensors(batch: Batch) -> list[Tensor]:
    return [part for tensor in tensors_in((batch.inputs, batch.targets)) for part in strided_parts(tensor)]


def _checksum(batch: Batch) -> int:
    checksum = 0
    for tensor in _tensors(batch):
        flat = tensor.detach().cpu().flatten().clone(memory_format=torch.contiguous_format)
        checksum = zlib.crc32(flat.view(torch.uint8).numpy().data, checksum)
    return checksum
