"""From the ranks' readings of one optimizer step to its estimates of ‖∇L‖² and tr Σ."""

from collections.abc import Mapping, Sequence
from statistics import harmonic_mean
from typing import NamedTuple

from curv._monitor.averaging import is_mean
from curv._monitor.step_norms import Reading
from curv._monitor.window import Step
from curv._stats.noise_scale import two_batch

NOT_FINITE = "the gradients are not finite"
HIDDEN = "a custom Function hides its use from the graph"
_MOST_UNEVEN = 1.1  # beyond this ratio of sizes, the estimate would depend on how the loop weights its micro-batches
_IN_PARTS = "its gradient for one batch arrives in several backward passes"


class Unusable(Exception):
    """A step that gives no measurement. The message says why."""


class Measurement(NamedTuple):
    step: Step
    left_out: dict[str, str]
    coarse: str  # why whole micro-batches stand in for examples, if they do
    size: float  # of the batches that are compared: 1, or the examples of a micro-batch
    joined: bool  # whether several calls of the model, whose examples may be the same, had one backward pass


def measure(readings: Sequence[Reading], sharded: Mapping[str, bool]) -> Measurement:
    """`sharded` tells, for each parameter in order, whether a rank holds only a part of its gradient."""
    sizes = [size for reading in readings for size in reading.sizes]
    if not sizes and not any(reading.flaw for reading in readings):
        raise Unusable(
            "no backward pass went through a call of the model. Call it as model(x), before step(), and outside of "
            "torch.func, forward mode, tracing and reentrant checkpoints"
        )
    if not all(reading.is_finite for reading in readings):
        raise Unusable(NOT_FINITE)
    if flaw := max(reading.flaw for reading in readings):
        raise Unusable(flaw)
    held = zip(*(reading.of_gradient for reading in readings), strict=True)
    of_sum = {name: _of_sum(norms, sharded[name]) for name, norms in zip(sharded, held, strict=True)}
    if not is_mean([reading.entries for reading in readings]):
        raise Unusable(
            "`.grad` is not the ranks' mean of this step's gradients. Call step() once for each zero_grad(), and leave "
            "the averaging to DDP or FSDP2, without compression or another divide factor"
        )

    in_parts = {name: _IN_PARTS for reading in readings for name in sorted(reading.in_parts)}
    left_out = {name: reason for reading in readings for name, reason in reading.left_out.items()} | in_parts
    coarse = max(reading.interaction for reading in readings)
    if len(sizes) < 2 and all(reading.by_signs for reading in readings):
        coarse = ""
    if _covers_nothing(left_out, of_sum):
        coarse = coarse or "no parameter has per-example norms ({}: {})".format(*next(iter(left_out.items())))
    if coarse:
        if _covers_nothing(in_parts, of_sum):
            raise Unusable("one batch had several backward passes. Add up the losses and run one")
        if len(sizes) < 2:
            raise Unusable(f"{coarse}, so the noise scale needs two micro-batches or two ranks in each step")
        if not all(reading.has_passes for reading in readings):
            raise Unusable(f"{coarse}, but only in some of the step's micro-batches")
        if max(sizes) > _MOST_UNEVEN * min(sizes):
            raise Unusable(f"{coarse}, so the noise scale needs micro-batches and ranks of one size")
        seen = zip(sharded, *(reading.of_passes for reading in readings), strict=True)
        left_out = {name: HIDDEN for name, *norms in seen if of_sum[name] and not any(norms)} | in_parts
        if _covers_nothing(left_out, of_sum):
            raise Unusable("the gradients are written into `.grad` by other means than autograd's")
        units, size, of_units = len(sizes), harmonic_mean(sizes), [reading.of_passes for reading in readings]
    elif sum(sizes) < 2:
        raise Unusable("the noise scale needs at least two examples in each step")
    else:
        units, size, of_units = sum(sizes), 1, [reading.of_examples for reading in readings]

    # A unit's share of the gradient, times the number of units, is the gradient of a small batch.
    moments = [
        (0, 0) if name in left_out else two_batch(units * sum(by_rank), large, size, units * size)
        for (name, large), *by_rank in zip(of_sum.items(), *of_units, strict=True)
    ]
    whole = sum(of_sum.values())
    share = _covered(left_out, of_sum) / whole if whole else float(left_out.keys().isdisjoint(of_sum))
    tokens = sum(reading.tokens for reading in readings)
    joined = any(reading.joined for reading in readings)
    return Measurement(Step.of(moments, share, sum(sizes), tokens), left_out, coarse, size, joined)


def _of_sum(held: Sequence[float], in_shards: bool) -> float:
    """The squared norm of the sum of the ranks' gradients, from those of what each holds of their mean."""
    if not in_shards and max(held) - min(held) > 1e-3 * held[0]:
        raise Unusable(
            "the ranks hold different gradients after the last backward pass. Use DDP or FSDP2, or pass "
            "distributed=False to measure each rank alone"
        )
    return (sum(held) if in_shards else held[0]) * len(held) ** 2


def _covered(left_out: Mapping[str, str], sq_norms: Mapping[str, float]) -> float:
    return sum(value for name, value in sq_norms.items() if name not in left_out)


def _covers_nothing(left_out: Mapping[str, str], sq_norms: Mapping[str, float]) -> bool:
    return bool(left_out) and not _covered(left_out, sq_norms)
