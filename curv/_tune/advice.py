"""Turns a finished search into a `Tuning`: the advice, the costs and the caveats."""

import math

from curv._stats.estimate import Estimate, undefined
from curv._tune.branch_trainer import WARM_UP, BranchTrainer
from curv._tune.records import Branch, Cost
from curv._tune.result import Tuning
from curv._tune.search import CHECKED_STRETCH, MOST_DOUBLINGS, SHORTEST_BRANCH, BranchSearch


def advice(search: BranchSearch, trainer: BranchTrainer, seconds: float, notes: list[str]) -> Tuning:
    runs = search.all_runs()
    steps, times, needed = search.steps_at_horizon(), search.seconds_at_horizon(), search.needed()
    costs = [
        Cost(size, search.best_rate(size), steps[size], times[size], needed[size], search.best_run(size).passes)
        for size in needed
    ]
    size = search.quickest()
    best = search.best_run(size) if search.runs[size] else None
    progressed = best is not None and best.losses[-1] < best.losses[0]
    if errors := [run.error for run in runs if run.error]:
        notes = [f"Branches that raised an error ({len(errors)}) count as diverged. {errors[0]}", *notes]
    return Tuning(
        batch_size=size,
        learning_rate=search.best_rate(size) if progressed else math.nan,
        critical=_critical(search, progressed),
        sizes=tuple(costs),
        own_batch_size=search.size,
        own_learning_rate=trainer.optimizers.rate,
        steps=search.steps,
        horizon=search.horizon,
        level=search.level,
        branches=tuple(Branch(run.size, run.rate, tuple(run.steps), tuple(run.losses), run.diverged) for run in runs),
        examples=sum(run.examples for run in runs),
        seconds=seconds,
        notes=(*_search_notes(search, size), *_data_notes(search, trainer), *notes) if progressed else tuple(notes),
    )


def no_advice(size: int, rate: float, steps: int, horizon: int, seconds: float, notes: list[str]) -> Tuning:
    """The result if the time ran out before the first branch."""
    return Tuning(
        batch_size=size,
        learning_rate=math.nan,
        critical=_too_soon(steps),
        sizes=(),
        own_batch_size=size,
        own_learning_rate=rate,
        steps=steps,
        horizon=horizon,
        level=-math.inf,
        branches=(),
        examples=0,
        seconds=seconds,
        notes=tuple(notes),
    )


def _too_soon(steps: int) -> Estimate:
    shorter = ", or lower `steps`" if steps > SHORTEST_BRANCH else ""
    return undefined(f"the time ran out too soon. Raise `seconds`{shorter}")


def _critical(search: BranchSearch, progressed: bool) -> Estimate:
    if len(search.needed()) > 1:
        return search.critical()
    if search.out_of_time:
        return _too_soon(search.steps)
    if not progressed:
        return undefined("no rate lowered the loss. The model may have converged: raise `steps`, or tune earlier")
    if search.error() >= 1:
        return undefined(
            "the loss fell too little after a branch's first steps, so the rate may be far off too. "
            "Raise `steps`, or tune earlier"
        )
    if len(search.runs) > 1:
        return undefined("no other size reached the target loss. Raise `steps`")
    return undefined("there are too few examples for another batch size. Pass more data")


def _search_notes(search: BranchSearch, advised: int) -> list[str]:
    needed, stretch = search.needed(), search.horizon / search.steps
    notes = []
    if search.out_of_time:
        unsettled = "" if search.settled else ", and the rate is only the best so far"
        notes.append(f"The time ran out, so fewer sizes were tried{unsettled}. Raise `seconds`.")
    if abs(search.best_power(advised)) > MOST_DOUBLINGS - 1:
        notes.append(
            "The best rate is at the end of the range that was tried. Set it in the optimizer, and tune again."
        )
    if missed := sorted(set(search.settled) - needed.keys()):
        notes.append(f"Batch size {' and '.join(map(str, missed))} did not reach the target loss at any rate tried.")
    if len(needed) < 2:
        return notes
    if search.error() > 0.4:
        notes.append("The loss fell little against its noise, so the steps are rough. Raise `steps`.")
    if short := [size for size, steps in needed.items() if size > search.size and steps < 2 * WARM_UP]:
        notes.append(
            f"From batch size {short[0]:,}, branches reached the target within {2 * WARM_UP} steps, half of them "
            "warm-up, so those rates are rough. Raise `steps`."
        )
    if too_quick := [size for size, steps in needed.items() if size < search.size and steps < needed[search.size] / 2]:
        notes.append(
            f"Batch size {too_quick[-1]:,} took under half the steps of yours, so the target loss is only a temporary "
            "dip. The other sizes' rates and the critical size are unreliable. "
            "Raise `steps`, or tune after the first steep fall."
        )
    if stretch > CHECKED_STRETCH:
        growth = "" if math.isnan(search.growth()) else f" (in the branches the power was {search.growth():.1f})"
        notes.append(
            f"The horizon is {stretch:.3g} branches long, and only {CHECKED_STRETCH} has been checked. The critical "
            f"size is taken to grow as its square root{growth}. Tune again later in the run, or raise `steps`."
        )
    return notes


def _data_notes(search: BranchSearch, trainer: BranchTrainer) -> list[str]:
    notes = []
    if search.total:
        passes = max(run.examples for run in search.all_runs()) / search.total
        overfitting = (
            "" if trainer.cache.has_held_out else " Progress is that of the training loss, which hides overfitting."
        )
        notes.append(
            f"The data ends after {search.total:,} examples: no size is larger, and a branch went through them up "
            f"to {passes:.3g} times.{overfitting} Pass more if you have more."
        )
    if accumulated := [size for size in search.needed() if search.best_run(size).passes > 1]:
        notes.append(
            f"From batch size {accumulated[0]:,}, steps were accumulated, as memory or the batches' shapes demand. "
            "One pass may be quicker: to time it, tune with a loader of that size."
        )
        if trainer.traits.inexact:
            notes.append(f"Accumulating is not the same as a larger batch here: {trainer.traits.inexact}.")
    if trainer.optimizers.keeps_state:
        notes.append("The optimizer cannot restart, so each branch began with a copy of its present state.")
    return notes
