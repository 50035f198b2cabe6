"""Reads a run's balance of noise and progress from its log, and finds the reasons not to trust it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from curv._logs.history import History
from curv._logs.rate_tags import SETUP, STEP_NOISE_LOSS, Setup
from curv._logs.tags import ALTERNATES
from curv._stats.rate_balance import Balance, Blocks, RunProfile, balance_of

_TESTED = "SGD", "Adam", "AdamW", "RMSprop", "Muon"
FEWEST_STEPS = 250
_TUNE = "`curv.tune` tries rates on held-out data."


class Run(NamedTuple):
    blocks: Blocks
    setup: Setup
    lacks_optimizers: bool = False  # whether N leaves out other optimizers of the same loss
    is_diverged: bool = False
    epochs: float | None = None


class Obstacle(NamedTuple):
    reason: str
    remedy: str


def run_of(history: History, others: Sequence[History] = ()) -> Run:
    setup, blocks = _setup_of(history), _profile_of(history).blocks()
    partners = [each for each in others if each is not history and _has_same_losses(each, history)]
    if not setup.shares_loss:
        partners = []
    for partner in partners:
        blocks = blocks._replace(noise=blocks.noise + _profile_of(partner, history).blocks().noise)
        if (kind := _setup_of(partner).optimizer) not in _TESTED:
            setup = setup._replace(optimizer=kind)
    if any(each.details.get(ALTERNATES) for each in (history, *partners)):
        setup = setup._replace(has_other_losses=True)
    is_diverged = "train/loss" in history and not np.isfinite(history["train/loss"].values[-1])
    return Run(blocks, setup, setup.shares_loss and not partners, is_diverged)


def balance_or_obstacle(run: Run) -> Balance | Obstacle:
    if obstacle := obstacle_in_loop(run):
        return obstacle
    blocks = run.blocks
    if blocks.end < FEWEST_STEPS:
        return Obstacle(f"a run of {blocks.end:,} steps is too short", f"It takes {FEWEST_STEPS} steps or more.")
    if (balance := balance_of(blocks)) is None:
        return Obstacle("the run has too few steps at its full rate", "Train on for twice as long as the warm-up.")
    if not balance.noise > 0:
        return Obstacle("the updates did not follow the gradients of the loss", _TUNE)
    return balance


def obstacle_in_loop(run: Run) -> Obstacle | None:
    """A reason that would hold however long the run."""
    setup = run.setup
    if not run.blocks.end:
        return Obstacle("no loss with a learning rate was recorded", _TUNE)
    if run.is_diverged:
        return Obstacle("the loss is not finite", "Try a quarter of the rate, or a longer warm-up.")
    if setup.has_other_losses:
        return Obstacle("the loop has several losses, so each one's target moves", "Compare runs by your own measure.")
    if setup.optimizer not in _TESTED:
        return Obstacle(f"the method has not been tested with {setup.optimizer or 'updates by hand'}", _TUNE)
    if setup.has_sparse_gradients:
        return Obstacle("the noise of sparse gradients is not measured", _TUNE)
    if run.lacks_optimizers:
        return Obstacle("another optimizer's weights add noise to the same loss", _TUNE)
    if setup.earlier_steps is None or setup.earlier_steps > run.blocks.end / 10:
        return Obstacle("the optimizer continues an earlier run", "Record a run from its start.")
    return None


def _setup_of(history: History) -> Setup:
    logged = history.details.get(SETUP)
    return (
        Setup(**{key: logged[key] for key in Setup._fields if key in logged}) if isinstance(logged, dict) else Setup()
    )


def _profile_of(history: History, losses_from: History | None = None) -> RunProfile:
    profile, source = RunProfile(), history if losses_from is None else losses_from
    if SETUP in history.details and "train/loss" in source and "train/learning_rate" in source:
        losses, rates = source["train/loss"], source["train/learning_rate"]
        steps, with_loss, with_rate = np.intersect1d(losses.steps, rates.steps, True, return_indices=True)
        profile.add_steps(steps, losses.values[with_loss], rates.values[with_rate])
    for step, noise in zip(*history.get(STEP_NOISE_LOSS, ((), ())), strict=True):
        profile.add_noise(step, noise)
    return profile


def _has_same_losses(first: History, second: History) -> bool:
    if "train/loss" not in first or "train/loss" not in second:
        return False
    own, other = first["train/loss"].values, second["train/loss"].values
    common = min(len(own), len(other))  # a killed run may have written one line more to one log
    return abs(len(own) - len(other)) <= 1 and np.array_equal(own[:common], other[:common], equal_nan=True)
