"""The advice on the learning rate from one run, and the cases in which it declines."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from curv._checks.finding import Finding
from curv._checks.rate_limits import Obstacle, Run, balance_or_obstacle, run_of
from curv._logs.history import History
from curv._logs.rate_tags import Setup
from curv._stats.estimate import rounded
from curv._stats.rate_balance import LEAST_FACTOR, MOST_FACTOR, Balance, Blocks, RunProfile, rate_factor

_ABOUT_RIGHT = 1.35
_UNCERTAINTY = 1.8  # of the method itself, as a factor; that of the measured progress is added


class RateAdvice(NamedTuple):
    """What to multiply the whole learning-rate schedule by: `factor`, likely between `low` and `high`.

    `factor` is 1 if the rate is about right, and None if the run cannot tell. `noise_loss` is the part of the last
    loss that decaying the rate would remove, or None. `text` says all this, or why not.
    """

    factor: float | None
    low: float | None
    high: float | None
    noise_loss: float | None
    text: str

    def __str__(self) -> str:
        return self.text


def advise(history: History, findings: Sequence[Finding] = (), others: Sequence[History] = ()) -> RateAdvice:
    """`others` are the logs of the script's other optimizers. Those that share this one's loss count with it."""
    if bug := next((each for each in findings if not each.check.startswith("rate-too-")), None):
        return cannot_tell(f"the finding `{bug.check}` comes first", "Fix it, and run again.")
    return advice_for(run_of(history, others))


def advice_on(profile: RunProfile, setup: Setup) -> RateAdvice:
    return advice_for(Run(profile.blocks(), setup))


def cannot_tell(reason: str, remedy: str) -> RateAdvice:
    return RateAdvice(None, None, None, None, f"Cannot tell the best learning rate: {reason}. {remedy}")


def advice_for(run: Run) -> RateAdvice:
    if isinstance(balance := balance_or_obstacle(run), Obstacle):
        return cannot_tell(*balance)
    factor, low, high = map(_rounded, _factors(balance))
    if 1 / _ABOUT_RIGHT < balance.factor < _ABOUT_RIGHT:
        factor, text = 1.0, "Your learning rate is about right."
    elif factor in (LEAST_FACTOR, MOST_FACTOR):
        text = f"Try {factor:g} times your learning rate ({low:g} to {high:g}), then read this advice again."
    else:
        text = f"Try {factor:g} times your learning rate ({low:g} to {high:g})."
    if run.setup.shares_loss:
        text += " That is for all the optimizers of this loss together."
    noise = _last_noise(run.blocks)
    return RateAdvice(factor, low, high, noise, f"{text} {_noise_sentence(noise, run.blocks)}".strip())


def _factors(balance: Balance) -> tuple[float, float, float]:
    """The factor, and its range."""
    low, high = (rate_factor(balance.noise, balance.progress + sign * balance.progress_error) for sign in (-1, 1))
    return balance.factor, low / _UNCERTAINTY, high * _UNCERTAINTY


def _rounded(factor: float) -> float:
    """To the nearest of 1, 1.5, 2, 2.5, 3, 4 and so on, since more digits would mean nothing."""
    choices = (
        0.1,
        0.15,
        0.2,
        0.25,
        0.3,
        0.4,
        0.5,
        0.6,
        0.7,
        1.0,
        1.5,
        2.0,
        2.5,
        3.0,
        4.0,
        5.0,
        6.0,
        8.0,
        10.0,
        12.0,
        16.0,
        20.0,
        30.0,
    )
    return min(choices, key=lambda choice: abs(math.log(choice / factor)))


def _last_noise(blocks: Blocks) -> float | None:
    """N at the last rate. It is averaged over the second half of the run, for each unit of rate."""
    late = blocks.where((blocks.first >= blocks.end / 2) & ~np.isnan(blocks.noise))
    if not len(late.rate) or not (rate := late.mean(late.rate)) > 0:
        return None
    return max(late.mean(late.noise), 0.0) * float(blocks.rate[-1]) / rate


def _noise_sentence(noise: float | None, blocks: Blocks) -> str:
    if noise is None:
        return ""
    if blocks.rate[-1] < 0.15 * blocks.rate.max():
        return "Your schedule's decay has removed nearly all the loss that noise adds."
    last = blocks.where(slice(-2, None))
    loss = last.mean(last.loss)
    amount = "much" if 0 < loss < 2 * noise else f"about {float(f'{noise:.2g}'):g}"
    return (
        f"Gradient noise causes {amount} of the present loss of {rounded(loss)}; decaying the rate would remove that."
    )
