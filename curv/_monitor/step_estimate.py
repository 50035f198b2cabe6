"""Turns the ranks' squared norms of one optimizer step into estimates of ‖∇L‖² and tr Σ."""

from collections.abc import Mapping, Sequence
from statistics import harmonic_mean
from typing import NamedTuple

from curv._monitor.averaging import is_mean
from curv._monitor.step_norms import RankNorms
from curv._monitor.window import StepMoments
from curv._stats.noise_scale import two_batch

NOT_FINITE = "the gradients are not finite"
HIDDEN = "a custom Function hides its use from the graph"
_MOST_UNEVEN = 1.1  # beyond this ratio of sizes, the estimate would depend on how the loop weights its micro-batches
_IN_PARTS = "its gradient for one batch arrives in several backward passes"


class SkippedStep(Exception):
    """A step that gives no measurement. The message says why."""


class Measurement(NamedTuple):
    """One step's estimates, with what the user should be told about them."""

    step: StepMoments
    left_out: dict[str, str]
    fallback_reason: str  # why whole micro-batches stand in for examples, if they do
    size: float  # of the batches that are compared: 1, or the examples of a micro-batch
    joined: bool  # whether several calls of the model, whose examples may be the same, had one backward pass


def measure(ranks: Sequence[RankNorms], sharded: Mapping[str, bool]) -> Measurement:
    """`sharded` tells, for each parameter in order, whether a rank holds only a part of its gradient."""
    sizes = [size for rank in ranks for size in rank.sizes]
    if not sizes and not any(rank.skip_reason for rank in ranks):
        raise SkippedStep(
            "no backward pass went through a call of the model. Call it as model(x), before step(), and outside of "
            "torch.func, forward mode, tracing and reentrant checkpoints"
        )
    if not all(rank.is_finite for rank in ranks):
        raise SkippedStep(NOT_FINITE)
    if skip_reason := max(rank.skip_reason for rank in ranks):
        raise SkippedStep(skip_reason)
    held = zip(*(rank.of_gradient for rank in ranks), strict=True)
    of_sum = {name: _of_sum(norms, sharded[name]) for name, norms in zip(sharded, held, strict=True)}
    if not is_mean([rank.entries for rank in ranks]):
        raise SkippedStep(
            "`.grad` is not the ranks' mean of this step's gradients. Call step() once for each zero_grad(), and leave "
            "the averaging to DDP or FSDP2, without compression or another divide factor"
        )

    in_parts = {name: _IN_PARTS for rank in ranks for name in sorted(rank.in_parts)}
    left_out = {name: reason for rank in ranks for name, reason in rank.left_out.items()} | in_parts
    fallback = max(rank.interaction for rank in ranks)
    if len(sizes) < 2 and all(rank.by_signs for rank in ranks):
        fallback = ""
    if _covers_nothing(left_out, of_sum):
        fallback = fallback or "no parameter has per-example norms ({}: {})".format(*next(iter(left_out.items())))
    if fallback:
        if _covers_nothing(in_parts, of_sum):
            raise SkippedStep("one batch had several backward passes. Add up the losses and run one")
        if len(sizes) < 2:
            raise SkippedStep(f"{fallback}, so the noise scale needs two micro-batches or two ranks in each step")
        if not all(rank.has_passes for rank in ranks):
            raise SkippedStep(f"{fallback}, but only in some of the step's micro-batches")
        if max(sizes) > _MOST_UNEVEN * min(sizes):
            raise SkippedStep(f"{fallback}, so the noise scale needs micro-batches and ranks of one size")
        seen = zip(sharded, *(rank.of_passes for rank in ranks), strict=True)
        left_out = {name: HIDDEN for name, *norms in seen if of_sum[name] and not any(norms)} | in_parts
        if _covers_nothing(left_out, of_sum):
            raise SkippedStep("the gradients are written into `.grad` by other means than autograd's")
        units, size, of_units = len(sizes), harmonic_mean(sizes), [rank.of_passes for rank in ranks]
    elif sum(sizes) < 2:
        raise SkippedStep("the noise scale needs at least two examples in each step")
    else:
        units, size, of_units = sum(sizes), 1, [rank.of_examples for rank in ranks]

    # A unit is an example or a micro-batch. Its part of the gradient, times `units`, is a small batch's gradient.
    moments = [
        (0, 0) if name in left_out else two_batch(units * sum(by_rank), large, size, units * size)
        for (name, large), *by_rank in zip(of_sum.items(), *of_units, strict=True)
    ]
    whole = sum(of_sum.values())
    share = _covered(left_out, of_sum) / whole if whole else float(left_out.keys().isdisjoint(of_sum))
    tokens = sum(rank.tokens for rank in ranks)
    joined = any(rank.joined for rank in ranks)
    return Measurement(StepMoments.of(moments, share, sum(sizes), tokens), left_out, fallback, size, joined)


def _of_sum(held: Sequence[float], in_shards: bool) -> float:
    """The squared norm of the ranks' summed gradient. `held` has each rank's squared norm of the averaged `.grad`."""
    if not in_shards and max(held) - min(held) > 1e-3 * held[0]:
        raise SkippedStep(
            "the ranks hold different gradients after the last backward pass. Use DDP or FSDP2, or pass "
            "distributed=False to measure each rank alone"
        )
    return (sum(held) if in_shards else held[0]) * len(held) ** 2


def _covered(left_out: Mapping[str, str], sq_norms: Mapping[str, float]) -> float:
    return sum(value for name, value in sq_norms.items() if name not in left_out)


def _covers_nothing(left_out: Mapping[str, str], sq_norms: Mapping[str, float]) -> bool:
    return bool(left_out) and not _covered(left_out, sq_norms)
