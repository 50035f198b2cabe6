"""The runs from which the learning rate cannot be advised, each with the reason and what to do."""

from typing import NamedTuple

import numpy as np

from curv._checks.rate_run import Run
from curv._stats.estimate import rounded
from curv._stats.rate_balance import TESTED_OPTIMIZERS, Balance, Blocks, balance_of

ABOUT_RIGHT = 1.35  # a factor nearer to 1 than this is not worth another run
_FEWEST_STEPS, FEWEST_STEPS_TO_CHECK = 250, 100  # a rate that is far off shows sooner
FEW_EPOCHS, _MANY_EPOCHS = 4, 30
_LEVEL_FACTORS = 0.7, 2  # beyond these, the noise is too large or too small for any progress that a level loss may hide
_TUNE = "`curv.tune` tries rates on held-out data."
HELD_OUT = "Compare rates by their held-out loss, as `curv.tune` does."


class Obstacle(NamedTuple):
    reason: str
    remedy: str


def obstacle_in_loop(run: Run) -> Obstacle | None:
    """A reason that holds whatever the loss does."""
    setup = run.setup
    if not run.blocks.end:
        return Obstacle("no loss with a learning rate was recorded", _TUNE)
    if setup.has_other_losses:
        return Obstacle("the loop has several losses, so each one's target moves", "Compare runs by your own measure.")
    if setup.optimizer not in TESTED_OPTIMIZERS:
        return Obstacle(f"the method has not been tested with {setup.optimizer or 'updates by hand'}", _TUNE)
    if setup.has_sparse_gradients:
        return Obstacle("the noise of sparse gradients is not measured", _TUNE)
    if run.lacks_optimizers:
        return Obstacle("another optimizer's weights add noise to the same loss", _TUNE)
    if setup.earlier_steps is None or setup.earlier_steps > run.blocks.end / 10:
        return Obstacle("the optimizer continues an earlier run", "Record a run from its start.")
    return None


def measured_balance(run: Run, fewest_steps: int) -> Balance | Obstacle:
    """The run's balance of noise and progress, if both were measured on a fixed target."""
    blocks = run.blocks
    if run.is_diverged:
        return Obstacle("the loss is not finite", "Try a quarter of the rate, or a longer warm-up.")
    if obstacle := obstacle_in_loop(run):
        return obstacle
    if blocks.end < fewest_steps:
        return Obstacle(f"a run of {blocks.end:,} steps is too short", f"It takes {fewest_steps} steps or more.")
    if (balance := balance_of(blocks)) is None:
        return Obstacle("the run has too few steps at its full rate", "Train for twice as long as the warm-up.")
    if not balance.noise > 0:
        return Obstacle("the updates did not follow the gradient of the loss", _TUNE)
    if _largest_rise(blocks) > 3 * balance.noise:
        return Obstacle(
            "the loss rose by more than gradient noise explains",
            "If the data or the target changes, as in RL, compare runs by your own measure. If not, halve the rate.",
        )
    return balance


def trusted_balance(run: Run) -> Balance | Obstacle:
    """The same, if it also shows the best rate."""
    if isinstance(balance := measured_balance(run, _FEWEST_STEPS), Obstacle):
        return balance
    blocks, epochs, is_raise = run.blocks, run.setup.epochs, balance.factor > 1
    if epochs is not None and epochs > _MANY_EPOCHS:
        return Obstacle(f"after {epochs:,} passes over the data, the training loss may hide overfitting", HELD_OUT)
    if is_raise and (epochs is None or epochs > FEW_EPOCHS) and _may_be_memorising(blocks, balance):
        return Obstacle("the training loss falls as it does when a model memorises repeated data", HELD_OUT)
    if balance.factor > 1 / ABOUT_RIGHT and _largest_rise(blocks) > 0:
        return Obstacle("the loss rose for a while, so training may be unstable", "Try half the rate, or a warm-up.")
    if is_raise and _is_smooth(blocks, balance):
        return Obstacle("the loss has no noise from batches, so it is stability that limits the rate", _TUNE)
    if balance.progress < 2 * balance.progress_error and _LEVEL_FACTORS[0] < balance.factor < _LEVEL_FACTORS[1]:
        return Obstacle(
            f"the loss is level near {rounded(balance.loss)}, within the scatter of its batches",
            f"A lower rate would gain {balance.noise:.2g} at most. {_TUNE}",
        )
    return balance


def _largest_rise(blocks: Blocks) -> float:
    """Of the loss, beyond three standard errors at each end. It leaves out the start, and rises with the rate."""
    later = blocks.where((blocks.first >= blocks.end / 32) & ~np.isnan(blocks.variance))
    variance = np.maximum(later.variance, later.mean(later.variance))  # a short block's own may be low by chance
    margin = 3 * np.sqrt(variance / later.size)
    rises = (later.loss - margin) - (later.loss + margin)[:, None]  # from the row's block to the column's
    return float(np.triu(rises * (later.rate <= 1.5 * later.rate[:, None]), 1).max(initial=0))


def _may_be_memorising(blocks: Blocks, balance: Balance) -> bool:
    """Whether the loss is heading for zero. On new data it flattens out."""
    return 0 < balance.loss < min(4 * balance.progress, 0.1 * blocks.loss[0])


def _is_smooth(blocks: Blocks, balance: Balance) -> bool:
    """Whether the loss's changes from step to step are just its trend, as with the whole data set in each batch."""
    used = balance.within(blocks)
    slopes = np.gradient(used.loss, used.first + used.size / 2)
    return bool(np.median(np.sqrt(used.variance) - 2 * np.abs(slopes)) <= 0)
