"""From the ranks' readings of one optimizer step to its estimates of ‖∇L‖² and tr Σ."""

from collections.abc import Mapping, Sequence
from statistics import harmonic_mean
from typing import NamedTuple

import numpy as np

from curv._monitor.tally import Reading
from curv._monitor.window import Step
from curv._stats.noise_scale import two_batch

NOT_FINITE = "the gradients are not finite"
_IN_PARTS = "its gradient for one batch arrives in several backward passes"


class Unusable(Exception):
    """A step that gives no measurement. The message says why."""


class Measurement(NamedTuple):
    step: Step
    left_out: dict[str, str]
    coarse: str  # why whole micro-batches stand in for examples, if they do
    joined: bool  # whether several calls of the model, whose examples may be the same, had one backward pass


def measure(readings: Sequence[Reading], sharded: Mapping[str, bool]) -> Measurement:
    """`sharded` tells, for each parameter in order, whether a rank holds only a part of its gradient."""
    sizes = [size for reading in readings for size in reading.sizes]
    if not sizes and not any(reading.flaw for reading in readings):
        raise Unusable("no backward pass went through a call of the model. Call it as model(x), before step()")
    of_examples, of_passes, held = norms = np.array([reading[:3] for reading in readings]).swapaxes(0, 1)
    if not np.isfinite(norms).all():
        raise Unusable(NOT_FINITE)
    if flaw := max(reading.flaw for reading in readings):
        raise Unusable(flaw)
    in_shards = np.array(list(sharded.values()))
    if len(readings) > 1 and not np.allclose(held[:, ~in_shards], held[0, ~in_shards], rtol=1e-3, atol=0):
        raise Unusable(
            "the ranks hold different gradients after the last backward pass. Use DDP or FSDP2, or pass "
            "distributed=False to measure each rank alone"
        )
    of_sum = np.where(in_shards, held.sum(0), held[0]) * len(readings) ** 2  # ranks average

    in_parts = {name: _IN_PARTS for reading in readings for name in sorted(reading.in_parts)}
    left_out = {name: reason for reading in readings for name, reason in reading.left_out.items()} | in_parts
    coarse = max(reading.interaction for reading in readings)
    if len(sizes) < 2 and all(reading.by_signs for reading in readings):
        coarse = ""
    if _covers_nothing(left_out, sharded, of_sum):
        coarse = coarse or "no parameter has per-example norms ({}: {})".format(*next(iter(left_out.items())))
    if coarse:
        left_out = in_parts
        if _covers_nothing(left_out, sharded, of_sum):
            raise Unusable("one batch had several backward passes. Add up the losses and run one")
        if len(sizes) < 2:
            raise Unusable(f"{coarse}, so the noise scale needs two micro-batches or two ranks in each step")
        if not all(reading.has_passes for reading in readings):
            raise Unusable(f"{coarse}, but only in some of the step's micro-batches")
        units, size, of_units = len(sizes), harmonic_mean(sizes), of_passes.sum(0)
    elif sum(sizes) < 2:
        raise Unusable("the noise scale needs at least two examples in each step")
    else:
        units, size, of_units = sum(sizes), 1, of_examples.sum(0)

    # A unit's share of the gradient, times the number of units, is the gradient of a small batch.
    covered = np.array([name not in left_out for name in sharded])
    moments = np.stack(two_batch(units * of_units, of_sum, size, units * size), 1) * covered[:, None]
    share = float(of_sum[covered].sum() / of_sum.sum()) if of_sum.any() else float(covered.all())
    tokens = sum(reading.tokens for reading in readings)
    joined = any(reading.joined for reading in readings)
    return Measurement(Step(moments, share, sum(sizes), tokens), left_out, coarse, joined)


def _covers_nothing(left_out: Mapping[str, str], names: Mapping[str, bool], sq_norms: np.ndarray) -> bool:
    return bool(left_out) and not sq_norms[[name not in left_out for name in names]].any()
