"""`example_scores`: each example's loss, gradient norm and self-influence."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from curv._budget import Budget
from curv._capture import TappedPass
from curv._capture.preconditioning import scales_for
from curv._dataset.alone import ExampleRunner, OwnLosses
from curv._dataset.inverse import DampedInverse, checked_options
from curv._dataset.passes import DatasetPasses
from curv._dataset.score_table import ExampleScores
from curv._distributed import Ranks
from curv._optimizers import divisors
from curv._rows import Rows, scale_columns, working_dtype
from curv._workload import LossFunction, Patterns, TrainingStep, Workload, require_targets
from curv._workload.grad_mode import differentiable
from curv._workload.gradient import step_gradient
from curv._workload.objective import NoGaussNewton


def example_scores(
    model: nn.Module,
    data: Any,
    loss: LossFunction | None = None,
    *,
    training_step: TrainingStep | None = None,
    self_influence: bool = True,
    params: Patterns = None,
    optimizer: Any = None,
    damping: float | None = None,
    samples: int | None = None,
    seed: int = 0,
    memory_limit: float | None = None,
    check: bool = True,
    distributed: bool = True,
) -> ExampleScores:
    """Three scores for each example of `data`, as tensors in the dataset's order; see docs/per-example.md.

    - `loss`: what the loss gives on that example alone, whatever else is in its batch.
    - `grad_norm`: the norm of that loss's gradient g.
    - `self_influence`: gᵀH⁻¹g, with the damped H of `influence`.

    The model runs in eval mode. Results of several checkpoints can be added with `+` or `sum`.

    Args:
        data: One batch, or an iterable of batches. A DataLoader that shuffles is read in its dataset's order.
        self_influence: False leaves that score out. One pass then suffices, and the loss need not be convex.
        optimizer: With Adam, AdamW or RMSprop, which divide by D, `grad_norm` is that of D^-½g.
        damping, samples, seed: As in `influence`.

    >>> model, x = nn.Linear(1, 1, bias=False), torch.tensor([[1.0], [3.0]])
    >>> _ = nn.init.ones_(model.weight)
    >>> scores = example_scores(model, (x, torch.zeros(2, 1)), nn.MSELoss())
    >>> scores["loss"], scores["grad_norm"]
    (tensor([1., 9.]), tensor([ 2., 18.]))
    """
    ranks = Ranks(distributed)
    with ranks.together():
        options = checked_options(damping, samples, seed)
        workload = Workload(model, loss, params, training_step, precise=False)
        budget, found = Budget(memory_limit, workload.device), divisors(optimizer, workload.parameters)
    ranks.require_same((bool(self_influence), bool(found)), "`self_influence` and `optimizer`")
    try:
        passes = DatasetPasses(
            "example_scores", workload, data, budget, check, "ekfac" if self_influence else "fisher", ranks
        )
    except NoGaussNewton as error:
        raise NoGaussNewton(error.cause, "`self_influence=False` gives the other scores.") from None
    with differentiable(workload.device):
        inverse = DampedInverse(passes, ranks, *options) if self_influence else None
        passes.stage, scales = "scores", {}
        if found:
            with passes.pinned():
                scales = scales_for(found, step_gradient(map(passes.evaluate, passes), workload.parameters, ranks))
        with ranks.together(), passes.pinned():
            table = _table(passes, inverse, scales)
    losses, sq_norms, inverse_sq_norms, factors = torch.cat(ranks.gather(table), 1)
    require_targets(factors.any())
    columns = {"loss": losses, "grad_norm": sq_norms.sqrt()}
    if inverse:
        columns["self_influence"] = inverse_sq_norms
    dtype = working_dtype(next(iter(workload.parameters.values())).dtype)
    return ExampleScores({name: values.to(dtype) for name, values in columns.items()})


def _table(passes: DatasetPasses, inverse: DampedInverse | None, scales: Mapping[str, Tensor]) -> Tensor:
    """Returns (4, this rank's examples): their losses, gᵀD⁻¹g, gᵀH⁻¹g and factors."""
    table = torch.zeros(4, passes.data.examples, dtype=torch.float64, device="cpu")
    runner, start = ExampleRunner(passes.capture), 0

    def squares_of(name: str, rows: Rows) -> Tensor:
        plain = (scale_columns(rows, scales[name]) if scales else rows).sq_norms()
        return torch.stack([plain, inverse.sq_norms(name, rows) if inverse else torch.zeros_like(plain)])

    def columns(tapped: TappedPass, own: OwnLosses) -> Tensor:
        if inverse or scales:
            squares = sum(tapped.gradient_rows(squares_of).values())
        else:
            squares = sum(tapped.gradient_sq_norms().values())
        squares = torch.as_tensor(squares).cpu().expand(2, -1)[:, : len(own.factors)] * own.factors.square()
        return torch.cat([own.losses[None], squares, own.factors[None]])

    for piece in passes:
        for tapped, own in runner.run(piece, for_norms=not (inverse or scales)):
            table[:, start : (start := start + len(own.losses))] = columns(tapped, own)
            del tapped  # before the next graph is built
    return table
