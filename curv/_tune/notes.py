"""The caveats that a `Tuning` prints."""

from typing import Any

from torch import nn
from torch.utils.data import SequentialSampler

from curv._distributed import Ranks
from curv._tune.batch_cache import looks_sorted
from curv._tune.branch_run import Fall
from curv._tune.optimizer_set import OptimizerSet
from curv._tune.rate_curve import MOST_DOUBLINGS
from curv._tune.rate_search import DECAY_FACTOR, SHORTEST_BRANCH, STRETCH, RateSearch
from curv._tune.schedule import Schedule
from curv._tune.size_search import SizeSearch
from curv._workload import Batch

MANY_EPOCHS = 5


def input_notes(
    model: nn.Module,
    data: Any,
    first: Batch,
    optimizers: OptimizerSet,
    horizon: int | None,
    epoch_steps: float,
    schedule: Schedule | None,
    ranks: Ranks,
) -> list[str]:
    in_order = isinstance(getattr(getattr(data, "batch_sampler", None), "sampler", None), SequentialSampler)
    unknown = "The optimizer has a scheduler, but the advice is for a constant rate. Pass `schedule=`."
    scheduled = "Your scheduler will overwrite `lr`: build it anew with the advised rate. Mid-run, keep its step."
    near_zero = "The schedule is near zero now, so the rates before scheduling were taken as yours."
    epochs = (horizon or 0) / epoch_steps
    repeats = f"Your run goes through the data {epochs:.3g} times, so it may overfit more than a branch does."
    notes = {
        "The loader does not shuffle, and branches see only its start. If the data is sorted, shuffle it.": in_order,
        "The data looks sorted, and branches read it in its order. Shuffle it, and tune again.": looks_sorted(first),
        f"{repeats} If you have more data, pass it.": epochs > MANY_EPOCHS,
        unknown: optimizers.scheduled and schedule is None,
        scheduled: optimizers.scheduled,
        near_zero: optimizers.uses_initial_rates and schedule is None,
        "Pass `horizon=`, the steps that remain in your run: longer runs need lower rates.": not horizon,
        "The model is in eval mode, and was trained so. Call `model.train()` if your loop does.": not model.training,
        f"Sizes are over all {ranks.count} ranks, and seconds leave out their communication.": ranks.count > 1,
    }
    return [note for note, applies in notes.items() if applies]


def rate_notes(rates: RateSearch) -> list[str]:
    assert rates.short and rates.long
    notes = []
    if (run := rates.decayed) is not None:
        best = (rates.long if run.request.steps == rates.steps else rates.short).best
        gain = Fall.between(best.batch_losses, run.batch_losses)
        notes.append(
            f"A linear decay to zero allows about {DECAY_FACTOR} times the rate. In {run.request.steps:,} steps it "
            f"reached a loss of {run.loss:.4g}, against {best.loss:.4g}{'' if gain.is_clear else ' (within noise)'}. "
            'To tune for it, pass `schedule="linear"`.'
            if gain.value > 0
            else f"A linear decay from {DECAY_FACTOR} times the rate did no better in {run.request.steps:,} steps."
        )
    if not rates.long.is_bracketed or abs(rates.long.lowest[0]) > MOST_DOUBLINGS - 1:
        notes.append(
            "The best branch was at the end of the range that was tried, so the rate is less sure. "
            + ("Raise `seconds`." if rates.branches.out_of_time else "To go on, tune again from the advised rate.")
        )
    if not rates.late_fall.is_clear:
        notes.append("The loss levelled off in the short branches. If it falls again later, the rate may be far off.")
    if rates.horizon >= (STRETCH + 1) * rates.steps:
        found = rates.long.rate(rates.long.lowest[0])
        notes.append(
            f"The run is {rates.horizon / rates.steps:.3g} branches long, so the advice is extrapolated: the branches' "
            f"best rate was {found:.2g}. To extrapolate less, raise `steps`."
        )
    return notes


def size_notes(sizes: SizeSearch, out_of_time: bool) -> list[str]:
    notes = []
    if out_of_time and len(sizes.matches) > 1:
        notes.append("The time ran out, so fewer sizes were tried. Raise `seconds`.")
    if sizes.over_budget:
        notes.append("Further sizes would have taken too long. To try them, name them in `sizes`.")
    if sizes.missed:
        listed = " and ".join(map(str, sorted(sizes.missed)))
        notes.append(f"Batch size {listed} did not reach the target loss at any rate tried.")
    if short := [size for size, steps in sizes.needed.items() if size != sizes.size and steps < SHORTEST_BRANCH]:
        notes.append(
            f"From batch size {short[0]:,}, branches had under {SHORTEST_BRANCH} steps, too few to advise by. "
            "Raise `steps`."
        )
    return notes


def data_notes(rates: RateSearch, sizes: SizeSearch, is_held_out: bool) -> list[str]:
    branches, trainer = rates.branches, rates.branches.trainer
    notes = []
    if branches.total:
        ends = f"The data ends after {branches.total:,} examples."
        if not is_held_out:
            notes.append(f"{ends} The loss is the training loss, which hides overfitting. Pass more, or `held_out=`.")
        if (factor := rates.overfitting_factor) > 1:
            notes.append(
                f"The best branch overfits, and a longer run does so more, so the rate was divided by {factor:.2g}. "
                "For a surer rate, raise `steps`."
            )
    if accumulated := [size for size in sizes.needed if sizes.matches[size].passes > 1]:
        notes.append(
            f"From batch size {accumulated[0]:,}, steps were accumulated, as memory or the batches' shapes demand. "
            "One pass may be quicker: to time it, tune with a loader of that size."
        )
        if trainer.traits.inexact:
            notes.append(f"Accumulating is not the same as a larger batch here: {trainer.traits.inexact}.")
    if trainer.optimizers.keeps_state:
        notes.append("The optimizer cannot restart, so each branch began with a copy of its present state.")
    return notes
