"""A trial on two examples: what each costs in memory, measured before the real work."""

from contextlib import suppress
from dataclasses import dataclass, replace

from curv._capture import Capture, root_of
from curv._planning.footprint import with_graph_bytes
from curv._rows import LookupTerm, OuterTerm, Rows
from curv._stats.summaries import can_factor
from curv._workload import Batch
from curv._workload.rollback import RandomState
from curv._workload.tree import tensors_in


def volume(batch: Batch) -> int:
    """What a batch's memory grows with, also where its sequences are longer than another's."""
    return max(tensor.numel() for tensor in tensors_in(batch.inputs) if tensor.shape[:1] == (batch.size,))


@dataclass(frozen=True)
class _Footprint:
    """One example's bytes in a parameter's rows."""

    size: int
    dense: float
    per_stack: float
    shared: float
    touched: int  # how many of the parameter's numbers; of an embedding, only the entries looked up
    factor_numbers: int | None  # in the Kronecker factors, if there are any

    @classmethod
    def of(cls, rows: Rows, expand: bool) -> "_Footprint":
        rows = rows.compact(keep_factors=True)
        shared = sum(term.inputs.values.nbytes for term in rows.terms if isinstance(term, OuterTerm))
        term, numbers = rows.factored, None
        if term and can_factor(rows, expand):
            numbers = term.layout[0] * (term.backprops.width**2 + term.inputs.stored_width**2)
        touched = term.positions * term.backprops.width if isinstance(term, LookupTerm) else rows.size
        stored = (rows.nbytes - shared) / rows.examples, shared / rows.examples
        return cls(rows.size, rows.size * rows.dtype.itemsize, *stored, touched, numbers)

    def kept(self, stacks: int, factored: bool) -> float:
        if not factored and self.per_stack >= self.dense:
            return stacks * self.dense
        return stacks * self.per_stack + self.shared


@dataclass(frozen=True)
class Trial:
    footprints: dict[str, _Footprint]
    root_rows: int
    expand: bool
    graph_bytes: float  # for each example
    volume: float
    splittable: bool

    @classmethod
    def run(cls, capture: Capture, spare: Capture, batch: Batch, roots: bool = True) -> "Trial":
        """`spare` is a capture without the self-check, which may learn wrong things from so few examples."""
        with spare, suppress(Exception):
            return cls._measure(spare, batch.select(slice(2)), roots)
        # The model or loss is tied to the batch's size, or has a fault, which the self-check names best.
        with RandomState(capture.device).replayed():
            capture.run(batch)
            return replace(cls._measure(capture, batch, roots), splittable=False)

    @classmethod
    def _measure(cls, capture: Capture, batch: Batch, roots: bool) -> "Trial":
        tapped, saved = with_graph_bytes(capture.workload.model, lambda: capture.run(batch))
        root = root_of(tapped.objective, capture.parameters) if roots else None
        count, expand = (root.count, root.per_position) if root else (0, False)
        footprints = tapped.gradient_rows(lambda name, rows: _Footprint.of(rows, expand))
        sizes = saved / batch.size, volume(batch) / batch.size
        return cls(footprints, count, expand, *sizes, tapped.objective.splittable)
