"""Finds the example behind a loss or gradient that is NaN or infinite."""

from collections.abc import Iterable

import torch

from curv._capture.diagnosis import NotFinite
from curv._errors import attempt
from curv._workload import Batch, Workload


def naming_example(error: NotFinite, workload: Workload, batches: Iterable[Batch], first: int, data: str) -> NotFinite:
    """`error`, with the index of the first example that fails without the others. Reads `batches` up to that one.

    `first` is the index of their first example, in what the message calls `data`."""
    with attempt(), workload.fresh() as spare:
        for batch in batches:
            if _fails(spare, batch):
                if (index := _failing_example(spare, batch)) is None:
                    break
                return NotFinite(f"{error} The first such example has index {first + index} in {data}.")
            first += batch.size
    return NotFinite(str(error))


def _fails(workload: Workload, batch: Batch) -> bool:
    objective = workload.evaluate(batch).objective
    if objective.empty:
        return False
    if not objective.value.isfinite().all():
        return True
    gradients = torch.autograd.grad(objective.value.sum(), list(workload.parameters.values()), allow_unused=True)
    return not all(gradient.sum().isfinite() for gradient in gradients if gradient is not None)


def _failing_example(workload: Workload, batch: Batch) -> int | None:
    """Finds its index by halving a batch that fails. None if the batch cannot be split, or if neither half fails."""
    indices = torch.arange(batch.size, device="cpu")
    while len(indices) > 1 and not batch.is_packed:
        # Two copies stand for one example, whose batch axis `squeeze()` would drop.
        halves = (half for half in indices.chunk(2) if _fails(workload, batch.select(half.expand(max(2, len(half))))))
        if (failing := next(halves, None)) is None:
            return None
        indices = failing
    return int(indices) if len(indices) == 1 else None
