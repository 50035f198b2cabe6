"""Turns the finished searches into a `Tuning`: the advice, the costs and the caveats."""

import math
from dataclasses import replace

from curv._stats.estimate import Estimate, undefined
from curv._tune.branch_run import BranchRun
from curv._tune.notes import data_notes, rate_notes, size_notes
from curv._tune.plan import Plan
from curv._tune.rate_search import COST_IN_BRANCHES, SHORTEST_BRANCH, STRETCH, RateSearch
from curv._tune.records import Branch, Cost
from curv._tune.result import NOT_ASKED, Tuning
from curv._tune.schedule import Schedule
from curv._tune.size_search import SizeSearch


def no_advice(size: int, rate: float, plan: Plan, schedule: Schedule, seconds: float, notes: list[str]) -> Tuning:
    """The result if the time ran out before the first branch."""
    return Tuning(
        batch_size=size,
        learning_rate=math.nan,
        critical=_too_soon(plan.first_steps if plan.is_given else 0),
        sizes=(),
        own_batch_size=size,
        own_learning_rate=rate,
        steps=plan.first_steps,
        horizon=plan.horizon,
        level=-math.inf,
        branches=(),
        examples=0,
        seconds=seconds,
        notes=tuple(notes),
        schedule=schedule.name,
    )


def advice(empty: Tuning, rates: RateSearch, sizes: SizeSearch | None, out_of_time: bool, is_held_out: bool) -> Tuning:
    """Fills in `empty`, a result without advice. `sizes` is None if the rate is not known."""
    runs = rates.branches.runs
    errors = [run.error for run in runs if run.error]
    raised = [f"Branches that raised an error ({len(errors)}) count as diverged. {errors[0]}"] if errors else []
    result = replace(
        empty,
        steps=rates.steps,
        level=rates.long.best.loss if rates.long else -math.inf,
        branches=tuple(_branch(run, rates.branches.start_loss) for run in runs),
        examples=sum(run.examples for run in runs),
        seconds=rates.branches.trainer.deadline.elapsed,
        notes=(*raised, *empty.notes),
    )
    if sizes is None:
        if rates.long:
            return replace(result, critical=_no_progress(rates))
        needed = f". Branches of {rates.steps:,} steps need about {_seconds(rates, rates.steps)}" if runs else ""
        return replace(result, critical=undefined(empty.critical.reason + needed))
    costs = [
        Cost(
            size,
            sizes.rate(size),
            sizes.steps_at_horizon(size),
            sizes.seconds_at_horizon(size),
            match.steps,
            match.passes,
        )
        for size, match in sorted(sizes.matches.items())
    ]
    notes = rate_notes(rates) + size_notes(sizes, out_of_time) + data_notes(rates, sizes, is_held_out)
    return replace(
        result,
        batch_size=sizes.quickest(),
        learning_rate=sizes.rate(sizes.quickest()),
        critical=_critical(sizes, out_of_time),
        sizes=tuple(costs),
        notes=(*notes, *result.notes),
    )


def _branch(run: BranchRun, start: float) -> Branch:
    request = run.request
    return Branch(request.size, request.rate, (0, request.steps), (start, run.loss), run.diverged, request.decayed)


def _too_soon(given_steps: int = 0) -> Estimate:
    shorter = ", or lower `steps`" if given_steps > SHORTEST_BRANCH else ""
    return undefined(f"the time ran out too soon. Raise `seconds`{shorter}")


def _no_progress(rates: RateSearch) -> Estimate:
    """Why there is no rate, and what would give one."""
    assert rates.short and rates.long
    if rates.long.fall.value > 0:
        is_early = rates.long.fall.is_clear
        fall, before = (rates.late_fall, rates.short.steps) if is_early else (rates.long.fall, 0)
        cause = (
            f"the branches' progress is within noise. From {before:,} to {rates.steps:,} steps, the least loss fell by "
            f"{fall.value:.2g} ± {2 * fall.error:.2g}"
        )
    else:
        cause = f"no rate lowered the loss in {rates.steps:,} steps"
    if rates.steps >= rates.horizon:
        return undefined(f"{cause}. The model may have converged: tune earlier, or for a longer `horizon`")
    steps = min(STRETCH * rates.steps, rates.horizon)
    return undefined(
        f"{cause}. Unless the model has converged, it needs longer branches: pass `steps={steps}` and "
        f"`sizes=[{rates.branches.size}]`, and allow about {_seconds(rates, steps)}"
    )


def _seconds(rates: RateSearch, steps: int) -> str:
    """The time that a search for the rate takes with branches of `steps`, at the pace so far."""
    branches = rates.branches
    each = branches.trainer.deadline.elapsed / branches.cost()
    return f"{math.ceil(each * (COST_IN_BRANCHES * steps + 10 * branches.evaluation_cost)):,} seconds"


def _critical(sizes: SizeSearch, out_of_time: bool) -> Estimate:
    if len(sizes.matches) > 1:
        return sizes.critical()
    if sizes.is_rate_only:
        return undefined(NOT_ASKED)
    if not sizes.is_possible:
        return undefined(
            "the loss fell too little from the short branches to the long ones. Raise `steps`, or tune earlier"
        )
    if out_of_time:
        return _too_soon()
    if sizes.missed:
        return undefined("no other size reached the target loss. Raise `steps`")
    return undefined("there are too few examples for another batch size. Pass more data")
