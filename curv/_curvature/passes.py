"""Repeatable passes over one rank's data, in pieces that fit in memory."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from torch import Tensor, nn

from curv._budget import Budget
from curv._capture.capture import Capture
from curv._capture.diagnosis import not_finite
from curv._capture.roots import root_of
from curv._capture.tapped_pass import TappedPass
from curv._curvature.snapshot import DataSnapshot, ModelSnapshot
from curv._planning.footprint import with_graph_bytes
from curv._torch import plain_forms
from curv._workload import Workload
from curv._workload.batch import Batch
from curv._workload.loss import LossFunction
from curv._workload.objective import Cotangent, Objective

_GRAPH_COPIES = 5  # a pass at its peak, in units of what the forward pass saves for the backward one
_FEW_OUTPUTS = 4096  # for each example; up to here a float64 loss costs next to nothing


class Passes:
    def __init__(
        self,
        model: nn.Module,
        data: Any,
        loss: LossFunction | None,
        params: str | Iterable[str] | None,
        memory_limit: float | None,
        check: bool,
        kind: str,
    ) -> None:
        workload = Workload(model, loss, params, precise=False)
        self.budget = Budget(memory_limit, workload.device)
        self.capture, self.check = Capture(workload, self.budget, check), check
        twice = kind in ("hessian", "ggn")  # fused attention has no second derivative
        self._attention: Callable[[], Any] = (lambda: plain_forms) if twice else nullcontext
        with self.capture:  # outside the caller's inference mode, so that the copies can join a graph
            self.model = ModelSnapshot(self.capture.workload.model, self.capture.device, self.budget)
            self.data = DataSnapshot(data, self.budget)
        self._piece = self.data.largest_batch
        self.nbytes = self.model.nbytes + self.data.nbytes
        """What this object and one pass take."""
        self.root_count = 0
        """The exact root's rows for each of the longest examples, if the loss has a root."""
        self.summed = self.per_position = False
        self.precision = [parameter.dtype for parameter in self.capture.parameters.values()]
        """The types that the model computes in."""
        if self.data.sample is None:
            return
        try:
            each, outputs = self._survey(self.data.sample, kind)
        except Exception:  # tied to the batch's size; or broken, and then it fails again
            each, outputs = self._survey(next(iter(self.data)), kind)
        # Nothing learnt from so few examples is kept. float32 loses a confident prediction's curvature.
        self.capture = Capture(workload.fresh(precise=outputs <= _FEW_OUTPUTS), self.budget, check)
        self.nbytes += 2 * sum(parameter.nbytes for parameter in self.capture.parameters.values())  # gradients
        if not self.budget.fits(self.nbytes + 1.5 * each * self._piece):  # the half is for the solvers
            self._split(each, Capture(workload.fresh(precise=True), self.budget))
        self.nbytes += each * self._piece

    def _survey(self, sample: Batch, kind: str) -> tuple[int, int]:
        """Learn the loss's form. Returns the bytes that a pass needs for each example, and its outputs."""
        with self.pinned():
            objective, saved = with_graph_bytes(self.capture.workload.model, lambda: self.evaluate(sample))
            self.summed = objective.reduction == "sum"
            if kind not in ("hessian", "fisher"):
                root = root_of(objective, self.capture.parameters)
                self.root_count, self.per_position = root.count, root.per_position
        self.precision += [output.dtype for output in objective.outputs]
        total = saved + sum(output.nbytes for output in objective.outputs)
        return _GRAPH_COPIES * total // sample.size, sum(map(Tensor.numel, objective.outputs)) // sample.size

    def _split(self, each: int, spare: Capture) -> None:
        self.budget.require(self.nbytes + 3 * each, "A pass over two examples", "Choose fewer `params`")
        if self._splittable(spare):
            self._piece = int((self.budget.limit - self.nbytes) / (1.5 * each))
        else:
            self.budget.require(
                self.nbytes + each * self._piece,
                f"A pass over {self._piece} examples, which this model or loss does not let us split,",
                "Pass smaller batches",
            )

    def _splittable(self, spare: Capture) -> bool:
        """Whether pieces give the matrix of the whole batch. What `spare` learns from a few examples is dropped."""
        few = next(batch for batch in self.data if batch.size == self._piece).select(slice(4))
        try:
            with self.model.applied(), spare, self._attention():
                objective = spare.run(few).objective
                repeats_penalty = objective.reduction == "sum" and objective.reached_directly(spare.parameters)
                return objective.splittable and not repeats_penalty
        except Exception:  # the examples interact, or the model or loss is tied to the batch's size
            return False

    @property
    def single(self) -> bool:
        """Whether one graph covers all the data, so that it can be kept at flat memory."""
        return self.data.count == 1 and self._piece >= self.data.largest_batch

    @contextmanager
    def pinned(self) -> Iterator[None]:
        """Within this, the model is as it was when the operator was made."""
        with self.model.applied(), self.capture, self._attention():
            yield

    def __iter__(self) -> Iterator[Batch]:
        return (piece for batch in self.data for piece in batch.split(self._piece))

    def evaluate(self, batch: Batch) -> Objective:
        evaluation = self.capture.workload.evaluate(batch)
        if not (evaluation.objective.empty or evaluation.objective.value.isfinite().all()):
            raise not_finite(self.capture.workload, evaluation)
        return evaluation.objective

    def roots(self, samples: int | None, seed: int, first: int) -> Iterator[tuple[TappedPass, Iterator[Cotangent]]]:
        """Each piece's tapped, and the cotangents of its root. `first` numbers this rank's first example."""
        for batch in self:
            tapped = self.capture.run(batch)
            root = root_of(tapped.objective, self.capture.parameters)
            if tapped.objective.weight:
                yield tapped, root.sampled(samples, seed, first) if samples else root.exact()
            first += batch.size
            del tapped, root  # before the next piece's graph is built
