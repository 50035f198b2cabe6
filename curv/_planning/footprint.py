"""How much memory batches, graphs and rows take."""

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
    """The numbers for each example in the largest input: what memory grows with where sequences get longer."""
    inputs = tensors_in(batch.inputs)
    by_example = [tensor for tensor in inputs if tensor.shape[:1] == (batch.size,)]
    return max([batch.size, *map(Tensor.numel, by_example or inputs)]) / batch.size


@contextmanager
def saved_tensors(model: nn.Module) -> Iterator[dict[int, tuple[int, torch.dtype]]]:
    """Collects the bytes and type of each storage that is saved for a backward pass, beyond the model's own."""
    own = {t.untyped_storage().data_ptr() for t in (*model.parameters(), *model.buffers()) if t.layout == torch.strided}
    saved: dict[int, tuple[int, torch.dtype]] = {}

    def note(tensor: Tensor) -> Tensor:
        if tensor.layout == torch.strided and (storage := tensor.untyped_storage()).data_ptr() not in own:
            saved[storage.data_ptr()] = storage.nbytes(), tensor.dtype
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        yield saved
    for buffer in model.buffers():  # a pass runs on copies of them
        if buffer.layout == torch.strided:
            saved.pop(buffer.untyped_storage().data_ptr(), None)


@dataclass(frozen=True)
class Footprint:
    """One example's bytes in a parameter's rows."""

    size: int  # the parameter's numbers
    dense: float  # a row that is written out
    per_stack: float  # a row as it is captured, without the layer's inputs
    shared: float  # those inputs, which all stacks share
    positions: int  # of the outer products that a row is the sum of; 0 if it has no such form
    touched: int  # how many of the parameter's numbers; of an embedding, only the entries looked up
    factor_numbers: int | None  # in the Kronecker factors, if there are any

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
        """The bytes of that many stacks: as captured if `factored`, else as `Rows.compact` leaves them."""
        if not factored and self.per_stack >= self.dense:
            return stacks * self.dense
        return stacks * self.per_stack + self.shared
