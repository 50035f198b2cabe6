"""Gradient SNR of a classifier that is trained as a policy."""

import math
import warnings
from collections.abc import Iterable, Mapping
from itertools import product
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from curv._budget import Budget
from curv._capture import Capture
from curv._errors import InputError
from curv._options import choice, integer
from curv._planning import Demand, Splitter, Trial
from curv._snr.advantages import Advantage, Estimator, advantage_of, checked_rollouts, checked_targets, drawn_weights
from curv._snr.methods import Point, exact_points, sampled_points
from curv._snr.samples import gradient_snr
from curv._snr.weighted_sums import CHUNK_NUMBERS
from curv._state.random_state import draws_undone
from curv._workload import Workload

if TYPE_CHECKING:
    import pandas as pd

__all__ = ["gradient_snr", "policy_gradient_loss", "rollout_snr"]


class Curves(dict[str, dict[int, Point]]):
    """The result of `rollout_snr`: `{estimator: {N: point}}`."""

    def to_pandas(self) -> "pd.DataFrame":
        """A row for each estimator and number of rollouts, with a column for each entry of a point."""
        import pandas as pd

        rows = [
            {"estimator": name, "rollouts": n, **point} for name, curve in self.items() for n, point in curve.items()
        ]
        return pd.DataFrame(rows).set_index(["estimator", "rollouts"])


def rollout_snr(
    model: nn.Module,
    batch: Any,
    estimators: Estimator | Iterable[Estimator] | Mapping[str, Estimator],
    rollouts: int | Iterable[int],
    *,
    method: str = "exact",
    samples: int = 64,
    probes: int | None = None,
    mini_batch_size: int = 512,
    params: str | Iterable[str] | None = None,
    seed: int = 0,
    memory_limit: float | None = None,
    check: bool = True,
) -> Curves:
    """The SNR of `policy_gradient_loss`'s gradient on a fixed batch, as `{estimator: {N: point}}`.

    A point has "mean" (‖E gradient‖²), "var" (the total variance over the draws) and "snr" (their ratio).
    If it is an estimate, "low" and "high" bound the SNR at 95%. `estimators` are "rloo", "grpo", "maxrl" or
    elementwise functions, in a list or a dict that names them: `mean_reward -> D`, for the advantage
    (reward − mean_reward) / D, or `(reward, mean_reward) -> advantage`.

    `method="exact"` sums over the binomial number of right draws, as docs/snr.md derives. Above 32 classes,
    one term of the variance is estimated from `probes` labels per example (4, unless given).
    `method="sample"` draws `samples` gradients per point. Neither's cost grows with N.

    >>> model = nn.Linear(1, 2, bias=False)
    >>> _ = nn.init.zeros_(model.weight)
    >>> curves = rollout_snr(model, (torch.ones(1, 1), torch.tensor([0])), ["rloo"], [2, 4])
    >>> [round(point["snr"], 3) for point in curves["rloo"].values()]
    [1.0, 6.0]
    """
    named = _named(estimators)
    rollouts = rollouts.tolist() if isinstance(rollouts, Tensor | np.ndarray) else rollouts
    counts = list(dict.fromkeys(map(checked_rollouts, rollouts if isinstance(rollouts, Iterable) else [rollouts])))
    if not (named and counts):
        raise InputError("Pass at least one estimator and one number of rollouts.")
    method, seed = choice("method", method, ("exact", "sample")), integer("seed", seed, None)
    samples, mini_batch_size = integer("samples", samples, 4), integer("mini_batch_size", mini_batch_size)
    probes = None if probes is None else integer("probes", probes, 2)
    if isinstance(batch, list) and all(isinstance(part, tuple | list | Mapping) for part in batch):
        raise InputError("rollout_snr takes one batch, (inputs, targets). Concatenate these; it cuts them itself.")

    workload, advantages = Workload(model, _placeholder_loss, params), list(named.values())
    capture = Capture(workload, Budget(memory_limit, workload.device), check)
    with draws_undone(workload.device):  # every pass gets the same dropout masks, whatever other threads draw
        with capture:
            batch = workload.batch(batch)
            trial = Trial.run(capture, batch, roots=False)
            per_pass, demand = _memory_plan(capture.budget, trial, batch.size, len(counts), len(named), method)
            parts = Splitter(workload, capture.budget, trial.width).pieces(batch, demand, mini_batch_size)
        points = []
        if method == "exact":
            for start in range(0, len(counts), per_pass):
                with capture:
                    points += exact_points(capture, parts, counts[start : start + per_pass], advantages, probes, seed)
        else:
            if check:
                with capture:
                    capture.run(parts[0])
            with capture:
                points = sampled_points(capture, parts, counts, advantages, samples, seed)

    found = dict(zip(product(counts, named), points, strict=True))
    if undefined := [f"{name} at N = {n}" for (n, name), point in found.items() if math.isnan(point["snr"])]:
        warnings.warn(
            f"The SNR is NaN for {', '.join(undefined)}: the gradient is always zero, as it is when each "
            "example's rollouts all earn the same reward.",
            RuntimeWarning,
            stacklevel=2,
        )
    return Curves({name: {n: found[n, name] for n in counts} for name in named})


def _named(estimators: Any) -> dict[str, Advantage]:
    if isinstance(estimators, Mapping):
        return {name: advantage_of(estimator) for name, estimator in estimators.items()}
    several = isinstance(estimators, Iterable) and not isinstance(estimators, str)
    named: dict[str, Estimator] = {}
    for estimator in estimators if several else [estimators]:
        name = getattr(estimator, "__name__", str(estimator))
        if named.setdefault(name, estimator) != estimator:
            raise InputError(f"There are two estimators named {name}. Pass a dict that names each.")
    return _named(named)


def _placeholder_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """Only the logits' graph is used. Unlike the target's, the likeliest label's loss is always finite."""
    checked_targets(logits, targets)
    return F.cross_entropy(logits, logits.argmax(1))


def _memory_plan(
    budget: Budget, trial: Trial, examples: int, counts: int, estimators: int, method: str
) -> tuple[int, Demand]:
    """How many values of N one pass can hold, and what that pass needs."""

    def kept(counts: int) -> float:
        return trial.gradient_bytes * (8 if method == "sample" else 2 + min(examples, counts * estimators))

    while counts > 1 and not budget.fits(2 * kept(counts)):
        counts = (counts + 1) // 2
    written = [f.dense for f in trial.footprints.values() if f.positions > 1 and method == "exact"]
    return counts, Demand(kept(counts), trial.pass_bytes(), 2 * max(written, default=0), 8 * CHUNK_NUMBERS)


def policy_gradient_loss(
    logits: Tensor,
    targets: Tensor,
    *,
    estimator: Estimator,
    rollouts: int,
    generator: torch.Generator | None = None,
) -> Tensor:
    """The mean of −advantage · log p(label) over `rollouts` labels that each example draws from its logits.

    This is REINFORCE (Williams 1992) with reward 1 for the target and 0 otherwise. `estimator` is "rloo",
    "grpo", "maxrl" or a function, as in `rollout_snr`. The labels are drawn as counts, so the
    cost does not grow with `rollouts`; `generator`, or else torch's global one, seeds them.

    >>> logits = torch.zeros(1, 2, requires_grad=True)
    >>> policy_gradient_loss(logits, torch.tensor([0]), estimator="maxrl", rollouts=2**26).backward()
    >>> logits.grad.round(decimals=2)  # MaxRL tends to the gradient of cross-entropy
    tensor([[-0.5000,  0.5000]])
    """
    advantage, rollouts = advantage_of(estimator), checked_rollouts(rollouts)
    logits = getattr(logits, "logits", logits)
    targets = checked_targets(logits, targets)
    seed = int(torch.randint(2**62, (), generator=generator, device=generator.device if generator else "cpu"))
    weights = drawn_weights(logits, targets, rollouts, advantage, np.random.default_rng(seed))
    log_p = logits.log_softmax(1, dtype=torch.promote_types(logits.dtype, torch.float32))
    weights = weights.to(log_p.dtype).to(log_p.device)
    return -(weights * log_p.where(weights != 0, 0)).sum() / len(logits)  # a masked class has log p = −inf
