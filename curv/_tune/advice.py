"""What a finished search says: the choice, the costs, and each doubt."""

import math

from curv._stats.estimate import Estimate, undefined
from curv._tune.result import Branch, Cost, Tuning
from curv._tune.runner import WARM_UP, Runner
from curv._tune.search import CHECKED_STRETCH, FURTHEST, SHORTEST_BRANCH, Search


def advice(search: Search, runner: Runner, seconds: float, notes: list[str]) -> Tuning:
    runs = search.all_runs()
    steps, times, needed = search.steps_at_horizon(), search.seconds_at_horizon(), search.needed()
    costs = [
        Cost(size, search.best_rate(size), steps[size], times[size], needed[size], search.leader(size).passes)
        for size in needed
    ]
    size = search.quickest()
    leader = search.leader(size) if search.runs[size] else None
    progressed = leader is not None and leader.losses[-1] < leader.losses[0]
    if errors := [run.error for run in runs if run.error]:
        notes = [f"Branches that raised an error ({len(errors)}) count as diverged. {errors[0]}", *notes]
    return Tuning(
        batch_size=size,
        learning_rate=search.best_rate(size) if progressed else math.nan,
        critical=_critical(search, progressed),
        sizes=tuple(costs),
        own_batch_size=search.size,
        own_learning_rate=runner.optimizers.rate,
        steps=search.steps,
        horizon=search.horizon,
        level=search.level,
        branches=tuple(Branch(run.size, run.rate, tuple(run.steps), tuple(run.losses), run.diverged) for run in runs),
        examples=sum(run.examples for run in runs),
        seconds=seconds,
        notes=(*_search_doubts(search, size), *_data_doubts(search, runner), *notes) if progressed else tuple(notes),
    )


def no_advice(size: int, rate: float, steps: int, horizon: int, seconds: float, notes: list[str]) -> Tuning:
    """For when the time ran out before the first branch."""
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


def _critical(search: Search, progressed: bool) -> Estimate:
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
        return undefined("no other size reached the level. Raise `steps`")
    return undefined("the data is too little to make another size. Pass more")


def _search_doubts(search: Search, advised: int) -> list[str]:
    needed, stretch = search.needed(), search.horizon / search.steps
    doubts = []
    if search.out_of_time:
        unsettled = "" if search.settled else ", and the rate is only the best so far"
        doubts.append(f"The time ran out, so fewer sizes were tried{unsettled}. Raise `seconds`.")
    if abs(search.best_power(advised)) > FURTHEST - 1:
        doubts.append("The best rate is the furthest that was tried. Set it in the optimizer, and tune again.")
    if missed := sorted(set(search.settled) - needed.keys()):
        doubts.append(f"Batch size {' and '.join(map(str, missed))} did not reach the level at any rate tried.")
    if len(needed) < 2:
        return doubts
    if search.error() > 0.4:
        doubts.append("The loss fell little against its noise, so the steps are rough. Raise `steps`.")
    if short := [size for size, steps in needed.items() if size > search.size and steps < 2 * WARM_UP]:
        doubts.append(
            f"From batch size {short[0]:,}, branches arrived within {2 * WARM_UP} steps, half of them warm-up, "
            "so those rates are rough. Raise `steps`."
        )
    if hasty := [size for size, steps in needed.items() if size < search.size and steps < needed[search.size] / 2]:
        doubts.append(
            f"Batch size {hasty[-1]:,} took under half the steps of yours, so the level is a passing dip: trust "
            "neither the other sizes' rates nor the critical size. Raise `steps`, or tune after the first steep fall."
        )
    if stretch > CHECKED_STRETCH:
        growth = "" if math.isnan(search.growth()) else f" (in the branches the power was {search.growth():.1f})"
        doubts.append(
            f"The horizon is {stretch:.3g} branches long, and only {CHECKED_STRETCH} has been checked. The critical "
            f"size is taken to grow as its square root{growth}. Tune again later in the run, or raise `steps`."
        )
    return doubts


def _data_doubts(search: Search, runner: Runner) -> list[str]:
    doubts = []
    if search.total:
        passes = max(run.examples for run in search.all_runs()) / search.total
        judged = "" if runner.feed.judges_unseen else " Progress is that of the training loss, which hides overfitting."
        doubts.append(
            f"The data ends after {search.total:,} examples: no size is larger, and a branch went through them up "
            f"to {passes:.3g} times.{judged} Pass more if you have more."
        )
    if accumulated := [size for size in search.needed() if search.leader(size).passes > 1]:
        doubts.append(
            f"From batch size {accumulated[0]:,}, steps were accumulated, as memory or the batches' shapes demand. "
            "One pass may be quicker: to time it, tune with a loader of that size."
        )
        if runner.survey.inexact:
            doubts.append(f"Accumulating is not the same as a larger batch here: {runner.survey.inexact}.")
    if runner.optimizers.keeps_state:
        doubts.append("The optimizer cannot restart, so each branch began with a copy of its present state.")
    return doubts
