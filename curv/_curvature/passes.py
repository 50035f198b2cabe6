"""Repeatable passes over one rank's data, in pieces that fit in memory."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cached_property, partial
from typing import Any, TypeVar

from torch import Tensor

from curv._budget import Budget
from curv._capture import Capture, TappedPass, root_of
from curv._curvature.kept_rows import KeptPiece
from curv._planning import Data, Demand, RepeatedData, Splitter, Trial
from curv._planning.footprint import Footprint
from curv._planning.trial import finite_objective
from curv._state.snapshot import ModelSnapshot
from curv._torch import plain_forms
from curv._tree import strided_parts, tensors_in
from curv._workload import Batch, Cotangent, Objective, Workload

Piece = TypeVar("Piece", Batch, KeptPiece)

LOADED_BATCHES = 3  # alive while a loader is read: the trial's, the present one and the next
_GRAPHS = 6  # a pass with second derivatives at its peak, in units of what the forward pass saves
_PASS_SHARE = 2 / 3  # of the memory that is left, if batches can be split; the rest is for the solvers
_FEW_OUTPUTS = 4096  # for each example; up to here a float64 loss costs next to nothing


def batch_bytes(data: Data) -> int:
    """The memory of the widest batch."""
    tensors = tensors_in((data.widest.inputs, data.widest.targets)) if data.widest else ()
    return sum(part.nbytes for tensor in tensors for part in strided_parts(tensor))


class Passes:
    """Holds a snapshot of the model and this rank's data, and yields the same pieces of batches on every pass.

    Pass a `workload` with `precise=False`: this class decides whether the loss is computed in float64."""

    def __init__(self, workload: Workload, data: Any, budget: Budget, check: bool, kind: str) -> None:
        self.budget, self.check, self.capture = budget, check, Capture(workload, budget, check)
        twice = kind in ("hessian", "ggn")  # fused attention has no second derivative
        self._attention: Callable[[], Any] = (lambda: plain_forms) if twice else nullcontext
        with workload:  # outside the caller's inference mode, so that the copies can join a graph
            self.model = ModelSnapshot(workload.model, workload.device, budget)
            self.data = self._read(workload, data)
        self.nbytes: float = self.model.nbytes + self.data.nbytes
        """The memory of this object and of one pass."""
        self.root_count = 0
        """The rows of the exact Gauss-Newton root for the longest example, or 0 if there is no root."""
        self.summed = self.per_position = False
        self.single = False
        """Whether one graph covers all the data, so that it can be kept between products."""
        self.precision = [parameter.dtype for parameter in workload.parameters.values()]
        """The types that the model computes in."""
        self.footprints: dict[str, Footprint] = {}
        self._left_free = 0.0
        self._pieces: Callable[[Batch], list[Batch]] = lambda batch: [batch]  # until there is a plan
        if self.data.widest is None:
            return
        with self.pinned():
            trial = Trial.run(self.capture, self.data.widest, not twice, kind not in ("hessian", "fisher"))
        self.root_count, self.per_position, self.summed = trial.root_rows, trial.expand, trial.summed
        self.precision += trial.output_dtypes
        # float32 loses a confident prediction's curvature.
        self.capture = Capture(workload.fresh(precise=trial.outputs <= _FEW_OUTPUTS), budget, check)
        self.footprints, self._each = trial.footprints, max(1, trial.pass_bytes(_GRAPHS))
        self._splitter = Splitter(self.capture.workload, budget, trial.width)
        gradient = sum(parameter.nbytes for parameter in workload.parameters.values())
        self._held = self.nbytes + 2 * gradient + (0 if self.data.held else LOADED_BATCHES * batch_bytes(self.data))
        self._plan()

    def _read(self, workload: Workload, data: Any) -> RepeatedData:
        return RepeatedData(workload, data, self.budget)

    def leave_room(self, nbytes: float) -> None:
        """Shrinks the pieces, as far as possible, to leave the caller `nbytes` more. Call it before the first pass."""
        self._left_free += nbytes
        if self.data.widest is not None and not self.budget.fits(self.nbytes + self._left_free):
            self._plan()

    def _plan(self) -> None:
        """Decide how batches are cut, and refuse now if the largest cannot fit."""
        held, each = self._held, self._each
        preferred = _PASS_SHARE * (self.budget.limit - held - self._left_free) / each
        self._pieces = partial(self._splitter.pieces, demand=Demand(held, each), preferred=preferred)
        with self.pinned():
            largest = next(batch for batch in self.data if batch.size == self.data.largest_batch)
            pieces = self._pieces(largest)
        self.single = self.data.count == len(pieces) == 1 and not self.capture.workload.changes_tensors
        self.nbytes = held + each * max(pieces[0].size, min(preferred, largest.size))

    @cached_property
    def row_bytes(self) -> float:
        """The bytes of one stack of rows for one example of the greatest length."""
        if self.data.widest is None:
            return 0
        with self.pinned():
            return Trial.run(self.capture, self.data.widest, roots=False).row_bytes(factored=True)

    @contextmanager
    def pinned(self, shift: Tensor | None = None) -> Iterator[None]:
        """Within this, the model is as it was when the operator was made, plus a flat `shift` of its parameters."""
        with self.model.applied(), ExitStack() as undo:
            if shift is not None:
                parameters = list(self.capture.parameters.values())
                for parameter, part in zip(parameters, shift.split([p.numel() for p in parameters]), strict=True):
                    values = parameter.data  # writing to it leaves the version that a kept graph checks
                    undo.callback(values.copy_, values.clone())
                    values.add_(part.view(parameter.shape))
            with self.capture, self._attention():
                yield

    def __iter__(self) -> Iterator[Batch]:
        return self.with_progress(self.pieces_of(self.data))

    def with_progress(self, pieces: Iterable[Piece]) -> Iterator[Piece]:
        """Yields the pieces of one pass. A subclass shows a progress bar meanwhile."""
        return iter(pieces)

    def pieces_of(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        return (piece for batch in batches for piece in self._pieces(batch))

    def evaluate(self, batch: Batch) -> Objective:
        return finite_objective(self.capture.workload, batch)

    def roots(
        self, samples: int | None, seed: int, first: int, visit: Callable[[TappedPass], None] | None = None
    ) -> Iterator[tuple[TappedPass, Iterator[Cotangent]]]:
        """Yields each piece's forward pass, with the cotangents whose rows form a root of the Gauss-Newton matrix.

        `first` is the number of this rank's first example, which seeds its sampled labels. `visit` is called with
        every forward pass, also one without targets, which is not yielded."""
        for batch in self:
            tapped = self.capture.run(batch)
            if visit:
                visit(tapped)
            root = root_of(tapped.objective, self.capture.parameters)
            if tapped.objective.weight:
                yield tapped, root.sampled(samples, seed, first) if samples else root.exact()
            first += batch.size
            del tapped, root  # before the next piece's graph is built
