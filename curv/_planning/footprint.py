"""Measures the memory that batches, autograd graphs and rows take."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from curv._linalg.kronecker import has_factors
from curv._rows import LookupTerm, OuterTerm, Rows
from curv._tree import tensors_in
from curv._workload import Batch


def width_of(batch: Batch) -> float:
    """Elements per example in the batch's largest input. Memory is assumed to grow in proportion to it."""
    inputs = tensors_in(batch.inputs)
    by_example = [tensor for tensor in inputs if tensor.shape[:1] == (batch.size,)]
    return max([batch.size, *map(Tensor.numel, by_example or inputs)]) / batch.size


@contextmanager
def saved_tensors(model: nn.Module) -> Iterator[dict[int, tuple[int, torch.dtype]]]:
    """Records each storage that autograd saves, as `{data_ptr: (bytes, dtype)}`, except parameters and buffers."""
    own = {t.untyped_storage().data_ptr() for t in (*model.parameters(), *model.buffers()) if t.layout == torch.strided}
    saved: dict[int, tuple[int, torch.dtype]] = {}

    def note(tensor: Tensor) -> Tensor:
        if tensor.layout == torch.strided and (storage := tensor.untyped_storage()).data_ptr() not in own:
            saved[storage.data_ptr()] = storage.nbytes(), tensor.dtype
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        yield saved
    for buffer in model.buffers():  # the pass ran on copies of the buffers, which `own` lacks
        if buffer.layout == torch.strided:
            saved.pop(buffer.untyped_storage().data_ptr(), None)


@dataclass(frozen=True)
class Footprint:
    """The size of one example's row for one parameter. `dense`, `per_stack` and `shared` are in bytes."""

    size: int  # the parameter's `numel`
    dense: float  # a row as a plain vector
    per_stack: float  # a row as it is captured, without the layer's inputs
    shared: float  # those inputs, which all stacks share
    positions: int  # how many outer products a row is the sum of; 0 if it has no such form
    touched: int  # elements of a row that can be nonzero; fewer than `size` for an embedding
    factor_numbers: int | None  # elements of the Kronecker factors; None if there are none

    @classmethod
    def of(cls, rows: Rows, expand: bool) -> "Footprint":
        rows = rows.compact(keep_factors=True)
        outer = [term for term in rows.terms if isinstance(term, OuterTerm)]
        shared = sum(term.inputs.values.nbytes for term in outer)
        term, numbers = rows.factored, None
        if term and has_factors(rows, expand):
            numbers = term.layout[0] * (term.backprops.width**2 + term.inputs.stored_width**2)
        return cls(
            size=rows.size,
            dense=rows.size * rows.dtype.itemsize,
            per_stack=(rows.nbytes - shared) / rows.examples,
            shared=shared / rows.examples,
            positions=sum(term.positions for term in outer),
            touched=term.positions * term.backprops.width if isinstance(term, LookupTerm) else rows.size,
            factor_numbers=numbers,
        )

    def kept(self, stacks: int, factored: bool) -> float:
        """Bytes per example to store `stacks` rows: as factors if `factored`, else in the form of `Rows.compact`."""
        if not factored and self.per_stack >= self.dense:
            return stacks * self.dense
        return stacks * self.per_stack + self.shared
