"""`critical_batch`: the batch size at which noise and signal are equal in one step."""

import warnings
from collections.abc import Iterable
from dataclasses import replace
from itertools import chain
from typing import Any

from torch import nn

from curv._budget import Budget
from curv._capture import Capture
from curv._critical.by_batch import sizes_by_batch
from curv._critical.by_example import ByExample, leading
from curv._critical.inputs import CriticalInputs
from curv._critical.progress import Progress
from curv._critical.result import SORTED, BatchSizes
from curv._distributed import Ranks
from curv._errors import InputError, InteractionError
from curv._optimizers import divisors
from curv._options import integer
from curv._planning import Data
from curv._workload import Batch, LossFunction, TrainingStep, Workload


def critical_batch(
    model: nn.Module,
    data: Any,
    loss: LossFunction | None = None,
    *,
    training_step: TrainingStep | None = None,
    params: str | Iterable[str] | None = None,
    dataset_size: int | None = None,
    optimizer: Any = None,
    curvature_examples: int = 256,
    seconds: float | None = None,
    seed: int = 0,
    check: bool = True,
    memory_limit: float | None = None,
    distributed: bool = True,
) -> BatchSizes:
    """The critical batch size for one step, from one pass over shuffled `data`.

    Whole runs often gain from a batch several times larger: use `curv.tune` to choose a batch size.

    `simple` is tr Σ / ‖∇L‖² and `noise` is tr(HΣ) / ∇LᵀH∇L (McCandlish et al. 2018), each with a 95% interval.
    Where the examples interact, as under BatchNorm, mixup or a contrastive loss, `simple` comes from the variance of
    whole batches, and there is no `noise`. In a process group, every rank calls this with its shard, and gets the
    result of the shards joined in rank order.

    Args:
        training_step: In place of `loss`: from a batch, as the loader yields it, to its scalar loss.
        dataset_size: The size of the training set, if `data` is drawn from it without replacement.
        optimizer: Adam, AdamW or RMSprop, to measure in its coordinates.
        curvature_examples: How many of the first examples give the Gauss-Newton H; at most half. 0 leaves `noise` out.
        seconds: Stop reading `data` after about this long, and answer from what was read.

    >>> import torch
    >>> model, x, y = nn.Linear(3, 1), torch.randn(2000, 3), torch.randn(2000, 1) + 2
    >>> sizes = critical_batch(model, (x, y), nn.MSELoss())
    >>> sizes.noise.resolved, list(sizes.per_parameter)
    (True, ['weight', 'bias'])
    """
    ranks = Ranks(distributed)
    with ranks.together():
        curvature_examples, seed = integer("curvature_examples", curvature_examples, 0), integer("seed", seed, None)
        dataset_size = None if dataset_size is None else integer("dataset_size", dataset_size, 2)
        progress = Progress(seconds, quiet=ranks.index > 0)
        workload = Workload(model, loss, params, training_step)
        limit, preconditioner = Budget(memory_limit, workload.device).limit, divisors(optimizer, workload.parameters)
    ranks.require_same(
        (list(workload.parameters), curvature_examples, seed, progress.is_set),
        "`params`, `curvature_examples` and `seed`, and `seconds` on all or on none",
    )
    with Capture(workload, Budget(min(ranks.gather(limit)), workload.device), check) as capture:
        with ranks.together():
            batches = Data(workload, data, capture.budget)
            batches.hold(2 * max(curvature_examples, 1))
        inputs = CriticalInputs(capture, batches, ranks, progress, preconditioner, dataset_size, seed)
        sizes = _measure(inputs, curvature_examples)
    cut_short = any(ranks.gather(inputs.cut_short))
    notes = {
        "The sizes are in the optimizer's preconditioned coordinates.": preconditioner,
        "The sizes describe the parameters chosen with `params`, not the whole model.": params is not None,
        "The time ran out before the data did. More `seconds` would narrow the intervals.": cut_short,
    }
    if SORTED in sizes.notes:
        warnings.warn(SORTED, stacklevel=2)
    return replace(sizes, notes=(*sizes.notes, *filter(notes.get, notes)))


def _measure(inputs: CriticalInputs, curvature_examples: int) -> BatchSizes:
    """Estimate from per-example gradients if every rank can, and else from whole batches."""
    ranks = inputs.ranks
    counts = ranks.gather(inputs.data.examples)
    if sum(counts) < 2:
        raise InputError(f"A variance needs at least two examples, and `data` has {sum(counts)}.")
    # `first` is exact wherever it matters: a rank that has not read all its data holds all of V's examples.
    wanted, first = min(curvature_examples, sum(counts) // 2), sum(counts[: ranks.index])
    head = list(chain.from_iterable(ranks.gather(list(leading(inputs.data.held, max(wanted, 2) - first)))))
    with ranks.together():
        prepared = _prepared(inputs, head, wanted)
    interactions = list(filter(None, ranks.gather(prepared if isinstance(prepared, str) else "")))
    if isinstance(prepared, ByExample) and not interactions:
        return prepared.sizes(first)
    return sizes_by_batch(inputs, interactions[0])


def _prepared(inputs: CriticalInputs, head: list[Batch], wanted: int) -> ByExample | str:
    """The per-example estimator, or the reason why it cannot be used."""
    # The loader fixes each source's share, so the difference between sources is no noise between batches.
    if any(batch.sources for batch in head):
        return "Each batch holds several sources"
    try:
        return ByExample(inputs, head, wanted)
    except InteractionError as error:
        return str(error)
