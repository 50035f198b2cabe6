"""Runs the model on two examples to measure how much memory each example will need."""

from dataclasses import dataclass
from functools import partial

import torch

from curv._capture import Capture, root_of
from curv._capture.diagnosis import not_finite
from curv._errors import CurvError, InteractionError, attempt
from curv._planning.footprint import Footprint, saved_tensors, width_of
from curv._rows import working_dtype
from curv._state.random_state import draws_undone
from curv._workload import Batch, Objective, Workload

FEW = 6  # examples to run the self-check on, when the trial on two fails


def finite_objective(workload: Workload, batch: Batch) -> Objective:
    """Evaluates the loss without capturing rows. Raises if it is NaN or infinite."""
    evaluation = workload.evaluate(batch)
    if not (evaluation.objective.empty or evaluation.objective.value.isfinite().all()):
        raise not_finite(workload, evaluation)
    return evaluation.objective


def interaction_in(capture: Capture, batch: Batch) -> InteractionError | None:
    """Runs the self-check on the first few examples, and returns the `InteractionError` if it raises one."""
    with Capture(capture.workload.fresh(), capture.budget, capture.check) as spare, attempt():
        try:
            spare.run(batch.select(slice(FEW)))
        except InteractionError as error:
            return error.with_traceback(None)  # the traceback would keep the graph alive
    return None


@dataclass(frozen=True)
class Trial:
    """Sizes for one example whose `width_of` is `width`. It holds no tensors, so it can be pickled or cached."""

    width: float
    graph_bytes: float  # saved for the backward pass
    outputs: float  # elements of the model's outputs that the loss uses
    output_bytes: float  # of those outputs, in the loss's dtype
    output_dtypes: frozenset[torch.dtype]
    summed: bool  # whether the loss is a sum over the examples
    footprints: dict[str, Footprint]  # empty without `rows`
    root_rows: int  # rows per example in the exact root; 0 without `roots`
    no_root: str  # with `may_lack_root`: why the loss has no root, or ""
    expand: bool  # whether the loss has a term for each position

    @classmethod
    def run(
        cls, capture: Capture, batch: Batch, rows: bool = True, roots: bool = True, may_lack_root: bool = False
    ) -> "Trial":
        """Call it inside `with capture`. `rows` also measures per-example gradients, and `roots` the Hessian's root."""
        measure = partial(cls._measure, width=width_of(batch), rows=rows, roots=roots, may_lack_root=may_lack_root)
        if not batch.is_packed:
            # Use a separate Capture: the routes and layouts found on two examples may be wrong for the real batch.
            with Capture(capture.workload.fresh(), capture.budget, False) as spare, attempt():
                return measure(spare, batch.select(slice(2)))
            if batch.size > FEW and rows and (error := interaction_in(capture, batch)):
                raise error
        # Two examples did not work, so use the whole batch. If the model is at fault, the self-check says how.
        with draws_undone(capture.device):
            if rows:
                capture.run(batch)
            return measure(capture, batch)

    @classmethod
    def _measure(
        cls, capture: Capture, batch: Batch, width: float, rows: bool, roots: bool, may_lack_root: bool
    ) -> "Trial":
        workload = capture.workload
        with saved_tensors(workload.model) as saved:
            tapped = capture.run(batch) if rows else None
            objective = tapped.objective if tapped else finite_objective(workload, batch)
        try:
            root, no_root = root_of(objective, capture.parameters) if roots else None, ""
        except CurvError as error:
            if not may_lack_root:
                raise
            root, no_root = None, str(error)
        expand = bool(root and root.per_position)
        output_bytes = sum(
            output.numel() * (8 if workload.precise else working_dtype(output.dtype).itemsize)
            for output in objective.outputs
        )
        return cls(
            width=width,
            graph_bytes=sum(nbytes for nbytes, _ in saved.values()) / batch.size,
            outputs=sum(output.numel() for output in objective.outputs) / batch.size,
            output_bytes=output_bytes / batch.size,
            output_dtypes=frozenset(output.dtype for output in objective.outputs),
            summed=objective.reduction == "sum",
            footprints=tapped.gradient_rows(lambda name, rows: Footprint.of(rows, expand)) if tapped else {},
            root_rows=root.count if root else 0,
            no_root=no_root,
            expand=expand,
        )

    def pass_bytes(self, graphs: float = 3) -> float:
        """Peak bytes per example during a pass.

        The default of three `graphs` counts the pass's own, the self-check's, and the backprops.
        """
        footprints = self.footprints.values()
        # Factored rows are processed one parameter at a time, while all dense rows may be alive at once.
        largest = max((footprint.kept(1, True) for footprint in footprints), default=0)
        dense = sum(footprint.per_stack for footprint in footprints if not footprint.positions)
        # Each graph holds the outputs and the loss's copy of them. One more is their gradient.
        return graphs * self.graph_bytes + (2 * graphs + 1) * self.output_bytes + largest + dense

    @property
    def gradient_bytes(self) -> float:
        """Bytes of one dense gradient of all parameters."""
        return sum(footprint.dense for footprint in self.footprints.values())

    def row_bytes(self, stacks: int = 1, factored: bool = False) -> float:
        """Bytes to store `stacks` rows of one example, for all parameters."""
        return sum(footprint.kept(stacks, factored) for footprint in self.footprints.values())
