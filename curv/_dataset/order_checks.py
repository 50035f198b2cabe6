"""Notices data that shuffles, reorders or drops examples where no sampler shows it."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.data import RandomSampler

from curv._budget import Budget
from curv._errors import InputError, attempt
from curv._planning import RepeatedData
from curv._state.random_state import draws_undone
from curv._tree import map_tensors, tensors_in
from curv._workload import Workload

UNTRACEABLE = "so a score could not be traced to its example"
_TRIED_EXAMPLES = 5  # more than two, since a sort leaves equal examples in their order


@dataclass(frozen=True)
class OrderedData:
    """The argument `name`, as it is to be read. `examples` is known if its loader was rebuilt to read in order."""

    data: Any
    name: str
    examples: int | None = None

    def read(self, workload: Workload, budget: Budget) -> RepeatedData:
        """Reads it within `with workload`. Raises if that shows that a position is not an index of the dataset."""
        if self.examples is None and not isinstance(self.data, list):
            return self._read_unless_shuffled(workload, budget)
        read = RepeatedData(workload, self.data, budget, self.name)
        if self.examples not in (None, read.examples):
            raise InputError(
                f"`{self.name}` makes {read.examples:,} examples of its dataset's {self.examples:,}, {UNTRACEABLE}. "
                "Filter or pack in the dataset, not in `collate_fn`. Or pass a list of batches, to score their rows."
            )
        return read

    def _read_unless_shuffled(self, workload: Workload, budget: Budget) -> RepeatedData:
        with _Permutations() as drawn:
            read = RepeatedData(workload, self.data, budget, self.name)
        # A shuffle permutes all examples once, or twice in a RandomSampler. An augmentation draws for each batch.
        is_shuffled = read.count > 1 and sum(length >= read.examples for length in drawn.lengths) in (1, 2)
        batches = getattr(self.data, "_index_sampler", None)  # with workers, `iter(loader)` has drawn already
        if is_shuffled or isinstance(getattr(batches, "sampler", batches), RandomSampler):
            raise InputError(
                f"`{self.name}` shuffles its examples, {UNTRACEABLE}. Pass the DataLoader itself, turn the shuffling "
                "off, or pass a list of batches, to score their rows."
            )
        return read


class _Permutations(TorchFunctionMode):
    """Notes the length of each `torch.randperm`."""

    def __init__(self) -> None:
        super().__init__()
        self.lengths: list[int] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is torch.randperm:
            self.lengths.append(len(result))
        return result


class CheckedCollate:
    """A `collate_fn` that raises on its first batch if it sorts the examples, as for `pack_padded_sequence`."""

    def __init__(self, collate: Callable[[Any], Any], name: str) -> None:
        self._collate, self._name, self._is_checked = collate, name, False

    def __call__(self, examples: Any) -> Any:
        if not self._is_checked and isinstance(examples, list) and len(examples) > 1:
            self._is_checked = True
            if any(self._sorts(*pair) for pair in pairwise(examples[:_TRIED_EXAMPLES])):
                raise InputError(
                    f"The `collate_fn` of `{self._name}` sorts or drops examples, {UNTRACEABLE}. Use one that does "
                    "not, as with `pack_padded_sequence(..., enforce_sorted=False)`, or `batch_size=1`."
                )
        return self._collate(examples)

    def _sorts(self, a: Any, b: Any) -> bool:
        """Whether two examples give the same batch in either order, although they differ."""
        with attempt():
            return self._same([a, b], [b, a]) and not self._same([a, a], [b, b])
        return False

    def _same(self, examples: list[Any], others: list[Any]) -> bool:
        first, second = self._tensors(examples), self._tensors(others)
        return len(first) == len(second) and all(map(torch.equal, first, second))

    def _tensors(self, examples: list[Any]) -> list[torch.Tensor]:
        with draws_undone(torch.device("cpu")):
            return tensors_in(self._collate([map_tensors(torch.clone, each) for each in examples]))  # it may alter them
