"""Each example's loss and gradient as they would be in a batch of its own.

In a batch, a mean over tokens divides every example's loss by the count of them all. Where the graph shows each
example's own count, one pass serves the whole batch. Otherwise the examples are run one at a time.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from curv._capture import Capture, TappedPass
from curv._errors import CurvError, InputError, attempt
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
        self._by_batch: bool | None = None  # whether whole batches have given the losses; None before the first

    def run(self, batch: Batch, for_norms: bool = False) -> Iterator[tuple[TappedPass, OwnLosses]]:
        """Yields passes that cover the examples in order."""
        if self._by_batch is not False:
            tapped = self._capture.run(batch, for_norms)
            with tapped.taps.active():  # a checkpointed loss runs the model again
                own = _own_losses(tapped.objective)
            if own and (self._by_batch or self._is_confirmed(tapped, batch, own)):
                self._by_batch = True
                yield tapped, own
                return
            self._by_batch = False
            del tapped
        if batch.is_packed:
            raise InputError(f"Each example's own loss is unknown, and this batch cannot be taken apart. {_OWN_LOSS}")
        for index in range(batch.size):
            yield self._run_one(_twice(batch, index))

    def _is_confirmed(self, tapped: TappedPass, batch: Batch, own: OwnLosses) -> bool:
        """Whether an example has the same loss by itself. It has not if the loss normalises weights over the batch."""
        if batch.is_packed or not tapped.deterministic:
            return True
        index = int(own.losses.abs().argmax())
        with attempt(), self._capture.workload.fresh() as spare:
            alone = float(spare.evaluate(_twice(batch, index)).objective.mean.detach())
            return math.isclose(alone, own.losses[index], rel_tol=_slack(tapped.precision))
        return True  # the model or the loss needs its batch size

    def _run_one(self, pair: Batch) -> tuple[TappedPass, OwnLosses]:
        try:
            tapped = self._capture.run(pair)
        except CurvError as error:
            raise type(error)(
                f"An example that works in its batch fails on its own, as when a mask leaves it nothing to average. "
                f"{_OWN_LOSS} The error was: {error}"
            ) from error
        objective = tapped.objective
        values = [[float(objective.mean.detach())], [float(not objective.empty)]]
        return tapped, OwnLosses(*torch.tensor(values, dtype=torch.float64, device="cpu"))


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
