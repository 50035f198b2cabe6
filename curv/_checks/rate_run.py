"""Reads from a log what the advice on the learning rate needs."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from curv._checks.run_end import is_trial
from curv._logs.history import History
from curv._logs.loop_records import EPOCHS
from curv._logs.rate_tags import READING, SETUP, Setup
from curv._logs.tags import ALTERNATES
from curv._stats.rate_balance import TESTED_OPTIMIZERS, Blocks, RunProfile


class Run(NamedTuple):
    blocks: Blocks
    setup: Setup
    lacks_optimizers: bool = False  # whether N leaves out other optimizers of the same loss
    is_diverged: bool = False
    is_trial: bool = False  # whether `curv check` made it, which may have stopped it early


def run_of(history: History, others: Sequence[History] = ()) -> Run:
    """Those of the `others` that step on the same loss add their noise to this log's."""
    setup, blocks = _setup_of(history), _blocks_of(history, history)
    partners = [each for each in others if setup.shares_loss and each is not history and _same_losses(each, history)]
    for partner in partners:
        added = _blocks_of(history, partner)
        blocks = blocks._replace(
            noise=blocks.noise + added.noise,
            noise_in_scales=blocks.noise_in_scales + added.noise_in_scales,
            squared_weights=blocks.squared_weights + added.squared_weights,
        )
        if (kind := _setup_of(partner).optimizer) not in TESTED_OPTIMIZERS:
            setup = setup._replace(optimizer=kind)
    setup = setup._replace(
        has_other_losses=any(each.details.get(ALTERNATES) for each in (history, *partners)),
        epochs=history.details.get(EPOCHS, {}).get("count"),
    )
    is_diverged = "train/loss" in history and not np.isfinite(history["train/loss"].values[-1])
    return Run(blocks, setup, setup.shares_loss and not partners, is_diverged, is_trial(history))


def _setup_of(history: History) -> Setup:
    logged = history.details.get(SETUP, {})
    return Setup(**{field: logged[field] for field in Setup._fields if field in logged})


def _blocks_of(history: History, noise_from: History) -> Blocks:
    profile = RunProfile()
    if SETUP in history.details and "train/loss" in history and "train/learning_rate" in history:
        losses, rates = history["train/loss"], history["train/learning_rate"]
        steps, with_loss, with_rate = np.intersect1d(losses.steps, rates.steps, True, return_indices=True)
        profile.add_steps(steps, losses.values[with_loss], rates.values[with_rate])
    columns = [dict(zip(*noise_from.get(tag, ((), ())), strict=True)) for tag in READING]
    for step in set().union(*columns):
        profile.add_noise(step, columns[0].get(step, np.nan), *(column.get(step, 0.0) for column in columns[1:]))
    return profile.blocks()


def _same_losses(first: History, second: History) -> bool:
    """Whether both logs have the same losses. A killed run may have written one line more to one of them."""
    if "train/loss" not in first or "train/loss" not in second:
        return False
    own, other = first["train/loss"].values, second["train/loss"].values
    common = min(len(own), len(other))
    return abs(len(own) - len(other)) <= 1 and np.array_equal(own[:common], other[:common], equal_nan=True)
