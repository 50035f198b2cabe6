"""The learning-rate schedule does not fit the loop that steps it.

A schedule counted in epochs and stepped after every batch takes the rate to nothing at once, and a cosine that runs
past its end takes it back up. One counted in batches and stepped once an epoch never leaves its start. So does one
that is never stepped, that is created anew in each epoch, or that belongs to another optimizer.

A rate has decayed too soon if it is a millionth of its peak for a quarter of the run, a thousandth for 70%, a hundredth
for 90% or a tenth for 95%. That, a climb along a cosine and a negative rate are also found in schedules written by
hand. A cosine is taken to cycle on purpose if it comes down a second time, and either its length is in whole epochs or
the run ends at one of its first four minima. A script may begin to step its scheduler at a later epoch, so in a run
that was stopped, one that was not stepped counts only if it holds the rate at the start of a warm-up.

    scheduler = StepLR(optimizer, step_size=30)          # 30 epochs
    for epoch in range(90):
        for batch in loader:
            train_step(batch); scheduler.step()          # bad
        scheduler.step()                                 # good
"""

import numpy as np

from curv._checks.finding import Answer, Finding, NotChecked
from curv._checks.gradient_steps import passes, steps_with_passes
from curv._checks.rate_shapes import dead_stretch, rebound, stair_length
from curv._checks.run_end import was_stopped
from curv._logs.history import History, Series
from curv._logs.loop_records import EPOCHS, SCHEDULERS, Scheduler

_FEWEST_STEPS = 20
_FEWEST_EPOCHS = 3  # begun without a step of the scheduler, in a run that has not ended
_LONGEST_WARM_UP, _MOST_EPOCHS = 50, 1000  # a longer warm-up or schedule is not counted in epochs
_LONG_EPOCH = 100  # steps
_FEWEST_SWINGS, _MOST_SWINGS = 2.9, 7.1  # the falls and climbs of a cosine that may cycle on purpose
_DECAYING = "StepLR", "MultiStepLR", "ReduceLROnPlateau"  # after some epochs at the first rate
_RISING = "OneCycleLR", "CyclicLR"  # from the rate that they give the optimizer
_PER_BATCH = "If the schedule is counted in epochs, call scheduler.step() once an epoch."
_PER_EPOCH = (
    'Call scheduler.step() after every optimizer.step(); in Lightning, set "interval": "step". Or count the schedule '
    "in epochs."
)


def check(history: History) -> Answer:
    if "train/learning_rate" not in history:
        return NotChecked("the log has no learning rate")
    rates = history["train/learning_rate"]
    if len(rates.steps) < _FEWEST_STEPS:
        return NotChecked(f"it needs {_FEWEST_STEPS} steps")
    schedulers = [Scheduler(**each) for each in history.details.get(SCHEDULERS, [])]
    own = [each for each in schedulers if each.is_own]
    stepped = [each for each in own if each.stepped is not None or each.last_epoch > 0]
    scheduler = max(stepped, key=lambda each: each.last_epoch, default=None)
    if scheduler and scheduler.is_given_metric:
        return _finding(
            scheduler,
            "The scheduler is given a metric in place of an epoch",
            f"`{scheduler.name}.step()` takes its argument for the epoch, so the schedule stays near epoch "
            f"{scheduler.last_epoch:,}.",
            "Call scheduler.step() without an argument. Only ReduceLROnPlateau takes a metric.",
        )._replace(is_certain=True)
    if np.ptp(rates.values) == 0:
        if not stepped:
            return _unused(history, rates, schedulers)
        if finding := _created_anew(rates, own):
            return finding
    return (
        _negative(rates, scheduler)
        or _past_its_end(history, rates, scheduler)
        or _over_too_soon(history, rates, scheduler)
        or ((_too_slow(history, rates, scheduler) or _in_warm_up(history, rates, scheduler)) if scheduler else None)
    )


def _finding(scheduler: Scheduler | None, title: str, evidence: str, advice: str, step: int | None = None) -> Finding:
    return Finding(title, evidence, advice, step, source=scheduler and (scheduler.stepped or scheduler.created))


def _progress(scheduler: Scheduler | None) -> str:
    if scheduler is None:
        return ""
    length = f", and was made for {scheduler.length:,}" if scheduler.length else ""
    times = scheduler.last_epoch - scheduler.first_epoch
    return f" `{scheduler.name}` was stepped {times:,} times in {scheduler.step:,} steps{length}."


def _is_per_batch(scheduler: Scheduler | None) -> bool:
    return scheduler is not None and scheduler.last_epoch - scheduler.first_epoch >= 0.9 * scheduler.step - 1


def _is_stepped_too_often(scheduler: Scheduler | None) -> bool:
    return scheduler is not None and scheduler.last_epoch - scheduler.first_epoch >= 1.5 * scheduler.step


def _length_advice(scheduler: Scheduler | None) -> str:
    if _is_stepped_too_often(scheduler):
        return "Call scheduler.step() once for each optimizer.step(), and not for each micro-batch or rank."
    if scheduler and not _is_per_batch(scheduler):
        return "Make the schedule as long as the run."
    if scheduler:
        return f"{_PER_BATCH} Otherwise make it as long as the run, in steps."
    return "Check whether the code that sets the rate counts epochs or steps, and make the schedule as long as the run."


def _unused(history: History, rates: Series, schedulers: list[Scheduler]) -> Answer:
    stays = f"The rate stayed at {rates.values[0]:.3g} for all {len(rates.steps):,} steps."
    if other := next((each for each in schedulers if not each.is_own), None):
        return _finding(
            other,
            "The scheduler belongs to another optimizer",
            f"{stays} `{other.name}`, made at {other.created}, changes the rate of an optimizer that takes no steps.",
            "Create the scheduler after the optimizer that trains the model, and give it that one.",
        )
    if not schedulers:
        return None
    scheduler = schedulers[-1]
    is_known = scheduler.is_final or scheduler.name != "ReduceLROnPlateau"  # whose steps show only in its count
    epochs, steps, length = history.details.get(EPOCHS, {}).get("count", 0), len(rates.steps), scheduler.length or 0
    is_in_batches = length > _MOST_EPOCHS and steps >= _LONG_EPOCH
    may_count_epochs = epochs == 1 and length < steps / 2  # and the run has ended within its first
    has_ended = is_known and not (was_stopped(history) or may_count_epochs)
    is_in_warm_up = scheduler.name in _RISING or rates.values[0] < 0.9 * (scheduler.base_rate or 0)
    is_overdue = (epochs >= _FEWEST_EPOCHS or is_in_batches) and (is_in_warm_up or not was_stopped(history))
    if not (has_ended or is_overdue or rates.values[0] == 0):
        return NotChecked(f"`{scheduler.name}` was not stepped in these {steps:,} steps: check that it is later")
    return _finding(
        scheduler,
        "The scheduler is never stepped",
        f"{stays} `{scheduler.name}` was created, but its step() was not called.",
        "Call scheduler.step() after each optimizer.step(), or after each epoch if the schedule is counted in epochs. "
        'In Lightning, return it from configure_optimizers(), with "interval": "step" for the former.',
    )


def _created_anew(rates: Series, own: list[Scheduler]) -> Finding | None:
    first = own[0]
    alike = [each for each in own if (each.name, each.created) == (first.name, first.created) and each.last_epoch <= 1]
    if len(alike) < max(len(own), _FEWEST_EPOCHS) or first.name not in _DECAYING:
        return None
    return Finding(
        "The scheduler is created anew inside the loop",
        f"The rate stayed at {rates.values[0]:.3g} for all {len(rates.steps):,} steps. `{first.name}` was created at "
        f"least {len(alike)} times, and began its count again each time.",
        "Create the scheduler once, before the loop over epochs.",
        source=first.created,
    )


def _negative(rates: Series, scheduler: Scheduler | None) -> Finding | None:
    below = np.flatnonzero(rates.values < -1e-6 * rates.values.max())
    if len(below) < 3 or rates.values.max() <= 0:
        return None
    return _finding(
        scheduler,
        "The learning rate becomes negative",
        f"It crossed zero at step {rates.steps[below[0]]:,} and fell to {rates.values.min():.3g}, so the updates raise "
        f"the loss.{_progress(scheduler)}",
        _length_advice(scheduler),
        int(rates.steps[below[0]]),
    )._replace(is_certain=True)


def _past_its_end(history: History, rates: Series, scheduler: Scheduler | None) -> Answer:
    found, length = rebound(rates.values), scheduler.length if scheduler else None
    # With fewer than three steps, a cosine has no shape of its own.
    if (
        not found
        and scheduler
        and scheduler.name == "CosineAnnealingLR"
        and length
        and scheduler.last_epoch > 2 * length
    ):
        levels = np.round(rates.values / (rates.values.max() or 1), 6)  # so that the first of equal minima is taken
        found = (low := int(levels.argmin())), low + int(levels[low:].argmax())
    if not found:
        return None
    (low, high), values, epochs = found, rates.values, history.details.get(EPOCHS, {})
    swing, is_per_epoch = max(high - low, 1), stair_length(values) > 1
    swings = 1 + (len(values) - low) / swing
    is_in_epochs = is_per_epoch or swing % epochs.get("steps", np.inf) == 0
    is_miscounted = _is_stepped_too_often(scheduler)
    is_miscounted |= not (is_per_epoch or was_stopped(history)) and swing == epochs.get("count")
    if swings >= _FEWEST_SWINGS and not is_miscounted:
        if is_in_epochs and was_stopped(history) and not is_per_epoch:
            return NotChecked("the cosine may cycle on purpose, or be as long as the number of epochs")
        ends_low = values[-1] - values[low] <= 0.1 * (values[high] - values[low]) and not was_stopped(history)
        if is_in_epochs or (ends_low and swings <= _MOST_SWINGS):
            return None
    return _finding(
        scheduler,
        "The cosine schedule runs past its end",
        f"The rate reached its minimum of {rates.values[low]:.3g} at step {rates.steps[low]:,}, and then climbed back "
        f"to {rates.values[high]:.3g} by step {rates.steps[high]:,}.{_progress(scheduler)}",
        f"{_length_advice(scheduler)} For cycles, use CosineAnnealingWarmRestarts.",
        int(rates.steps[low]),
    )._replace(is_certain=is_miscounted or swings > _MOST_SWINGS)


def _over_too_soon(history: History, rates: Series, scheduler: Scheduler | None) -> Finding | None:
    if scheduler and scheduler.name == "ReduceLROnPlateau" and not (_is_per_batch(scheduler) and _is_noisy(history)):
        return None  # it has lowered the rate because training had converged
    if (stretch := dead_stretch(rates.values, is_scheduled=_is_per_batch(scheduler))) is None:
        return None
    step, peak = int(rates.steps[stretch.start]), stretch.peak
    return _finding(
        scheduler,
        "The learning rate decays to nothing" if stretch.level < 0.1 else "The schedule is over almost at once",
        f"It fell from {peak:.3g} to {rates.values[stretch.start]:.3g} by step {step:,}, and stayed that low or lower "
        f"for {stretch.length:,} of the {len(rates.steps):,} steps. It ended at {rates.values[-1]:.3g}."
        f"{_progress(scheduler)}",
        _length_advice(scheduler),
        step,
    )._replace(is_certain=stretch.is_certain)


def _is_noisy(history: History) -> bool:
    """Whether the loss varies from step to step at the end. Without mini-batches, each step is an epoch."""
    last = history["train/loss"].values[-_FEWEST_STEPS:] if "train/loss" in history else np.zeros(1)
    return bool(np.isfinite(last).all() and np.ptp(last) > 1e-3 * np.abs(last).max())


def _too_slow(history: History, rates: Series, scheduler: Scheduler) -> Finding | None:
    steps, values, length = len(rates.steps), rates.values, scheduler.length or 0
    has_ended, stair = not was_stopped(history), stair_length(values) or steps
    title, advice = "A schedule counted in batches is stepped once an epoch", _PER_EPOCH
    if stair >= 4 and not _is_per_batch(scheduler):
        rises = np.diff(values)
        gap = (scheduler.base_rate or 0) - values[-1]
        is_warming = rises.min() >= 0 and rises.max() > 0 and gap > values[-1]
        is_found = is_warming and gap > _LONGEST_WARM_UP * rises.max()
        if has_ended:
            is_found |= abs(length - steps) <= 0.1 * steps
        # A length in batches is a multiple of an epoch's, and one in epochs is round.
        is_found |= (
            length >= steps and length % stair == 0 and length > 100 and (length > _MOST_EPOCHS or length % 50 > 0)
        )
    elif has_ended and _is_per_batch(scheduler):
        parts = np.median([len(passes(calls)) for calls in steps_with_passes(history).values()] or [0])
        is_found = bool(parts >= 2 and abs(length - parts * steps) <= 0.02 * length)
        title = "The schedule is counted in micro-batches"
        advice = f"Divide its length by the {parts:.0f} micro-batches of a step."
    else:
        return None
    if not is_found:
        return None
    evidence = f"The rate only went from {values[0]:.3g} to {values[-1]:.3g}.{_progress(scheduler)}"
    return _finding(scheduler, title, evidence, advice)


def _in_warm_up(history: History, rates: Series, scheduler: Scheduler) -> Finding | None:
    values, base = rates.values, scheduler.base_rate or 0
    is_rising = np.diff(values).min() >= 0 and values[-1] > values[0]
    if was_stopped(history) or len(values) < _LONG_EPOCH or not is_rising or values[-1] >= base / 4:
        return None
    return _finding(
        scheduler,
        "The run ends early in its warm-up",
        f"The rate rose only to {values[-1]:.3g}, of the {base:.3g} given to the optimizer.{_progress(scheduler)}",
        "Shorten the warm-up to a small part of the run." if _is_per_batch(scheduler) else _PER_EPOCH,
    )
