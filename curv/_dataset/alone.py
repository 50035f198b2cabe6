"""Each example's loss and gradient as they would be in a batch of its own.

In a batch, a mean over tokens divides every example's loss by the count of them all. Where the graph shows each
example's own count, one pass serves the whole batch. Otherwise the examples are run one at a time.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from curv._capture import Capture, TappedPass
from curv._errors import CurvError, InputError, attempt
from curv._graph.graph import edge_of
from curv._rows import coarsest, tolerance
from curv._torch import in_float64, shape_of
from curv._workload import Batch, Objective

_OWN_LOSS = "Let the loss return one value for each example."


class OwnLosses(NamedTuple):
    """Tensors of shape (m,), in float64 on the CPU, for the first m examples of a pass."""

    losses: Tensor  # zero for an example without targets
    factors: Tensor  # which turn the pass's rows into the gradients of those losses; zero without targets


class ExampleRunner:
    """Runs batches within `with capture`."""

    def __init__(self, capture: Capture) -> None:
        self._capture = capture
        self._by_batch = True  # until a whole batch has not given the losses
        self._is_summed = False

    def run(self, batch: Batch, for_norms: bool = False) -> Iterator[tuple[TappedPass, OwnLosses]]:
        """Yields passes that cover the examples in order."""
        if self._by_batch:
            tapped = self._capture.run(batch, for_norms)
            with tapped.taps.active():  # a checkpointed loss runs the model again
                own = _own_losses(tapped.objective)
            if own and self._is_confirmed(tapped, batch, own):
                yield tapped, own
                return
            self._by_batch, self._is_summed = False, tapped.objective.reduction == "sum"
            del tapped
        if batch.is_packed:
            raise InputError(f"Each example's own loss is unknown, and this batch cannot be taken apart. {_OWN_LOSS}")
        for index in range(batch.size):
            yield self._run_one(batch, index)

    def _is_confirmed(self, tapped: TappedPass, batch: Batch, own: OwnLosses) -> bool:
        """Whether the examples with the highest and the median loss have the same loss by themselves.

        They have not if the loss normalises weights over the batch. Equal weights hide that, so each batch is tried."""
        workload = self._capture.workload
        is_builtin = type(workload.loss_function).__module__ == nn.MSELoss.__module__
        if is_builtin or batch.is_packed or not tapped.deterministic or _is_cross_entropy(tapped.objective):
            return True
        ranked = [index for index in own.losses.abs().argsort().tolist() if own.losses[index]]
        slack, floor = _slack(tapped.precision), tolerance(tapped.precision) * float(own.losses.abs().max())
        with attempt(), workload.fresh() as spare:
            for index in {*ranked[-1:], *ranked[: (len(ranked) + 1) // 2][-1:]}:
                alone = float(spare.evaluate(_twice(batch, index)).objective.mean.detach())
                if not math.isclose(alone, own.losses[index], rel_tol=slack, abs_tol=floor):
                    return False
        return True  # also if the model or the loss needs its batch size

    def _run_one(self, batch: Batch, index: int) -> tuple[TappedPass, OwnLosses]:
        tapped = None
        if self._is_summed:  # two copies would share a penalty that is added to the sum
            with attempt():
                tapped = self._capture.run(batch.select(slice(index, index + 1)))
        try:
            tapped = tapped or self._capture.run(_twice(batch, index))
        except CurvError as error:
            raise type(error)(
                f"An example that works in its batch fails on its own, as when a mask leaves it nothing to average. "
                f"{_OWN_LOSS} The error was: {error}"
            ) from error
        objective = tapped.objective
        values = [[float(objective.mean.detach())], [float(not objective.empty)]]
        return tapped, OwnLosses(*torch.tensor(values, dtype=torch.float64, device="cpu"))


def _is_cross_entropy(objective: Objective) -> bool:
    """Whether the loss is the very result of one cross-entropy, so that no other code has weighted it."""
    return any(edge_of(term.result) == edge_of(objective.value) for term in objective.softmax_terms)


def _twice(batch: Batch, index: int) -> Batch:
    """Two copies of one example. With a single one, a `squeeze()` in the model would drop the batch axis."""
    return batch.select(torch.tensor([index, index], device="cpu"))


def _slack(precision: torch.dtype) -> float:
    """Other batch sizes may use other kernels, so this is no finer than float16's rounding."""
    return tolerance(coarsest([precision, torch.float16]))


def _on_cpu(values: Tensor) -> Tensor:
    return in_float64(values.detach()).cpu()


def _own_losses(objective: Objective) -> OwnLosses | None:
    """Reads the examples' losses off the graph. None unless each term is a sum, or a mean with known counts."""
    size, is_summed = objective.size, objective.reduction != "mean"
    ones = torch.ones(size, dtype=torch.float64, device="cpu")
    if objective.reduction == "none" or size == 1:
        return OwnLosses(_on_cpu(objective.value).reshape(size), ones * (not objective.empty))
    owners_of = objective.summand_owners
    parts, shares = [], []  # for each term: every example's part of its value, and of its divisor
    for term in objective.reductions:
        unreduced, edge = objective.unreduced.get(term.edge), term.summands[0][0]
        if unreduced is None or edge not in owners_of or (values := unreduced.values()).shape != shape_of(*edge):
            return None
        owners = owners_of[edge]
        slope = float(term.slope) / (values.numel() if term.kind == "mean" else 1)
        parts.append(_on_cpu(owners.flat(values)).sum(1) * slope)
        if unreduced.counts is not None:
            counts = _on_cpu(owners.flat(unreduced.counts)).sum(1)
            shares.append(counts / (counts.sum() or 1))
        elif is_summed or (term.kind == "mean" and owners.index is None):
            shares.append(ones / size)
        else:
            return None
    if not parts or not all(torch.allclose(share, shares[0]) for share in shares):
        return None
    stacked, value = torch.stack(parts), float(objective.value.detach())
    # Anything that the terms miss, such as a penalty, shows as a remainder.
    if not abs(stacked.sum() - value) <= tolerance(objective.value.dtype) * stacked.abs().sum():
        return None
    factors = (size * shares[0]).reciprocal().nan_to_num(posinf=0)
    return OwnLosses(stacked.sum(0) * (1 if is_summed else size) * factors, factors)
