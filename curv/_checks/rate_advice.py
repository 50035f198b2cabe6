"""The advice on the learning rate from one run."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from curv._checks.finding import Finding
from curv._checks.rate_limits import ABOUT_RIGHT, FEW_EPOCHS, HELD_OUT, Obstacle, trusted_balance
from curv._checks.rate_run import Run, run_of
from curv._logs.history import History
from curv._stats.rate_balance import LEAST_FACTOR, MOST_FACTOR, Balance, Blocks

_UNCERTAINTY = 1.9  # of the method itself, as a factor; that of the measured progress is added
_ROUND_FACTORS = 0.1, 0.15, 0.2, 0.25, 0.3, 0.4, 0.5, 0.6, 0.7, 1, 1.5, 2, 2.5, 3, 4, 5, 6, 8, 10, 12, 16, 20, 30
# On repeated data, the training loss asks for too high a rate. In sweeps that was by about this factor where its fall
# grew steeper, and else by what this power of the epochs, on the cost of noise, makes up for.
_MEMORISING, _EPOCHS_POWER = 4, 0.5
_DECAYED = 0.15  # of the peak rate
_FACTORS_OF_FINDINGS = {"rate-too-high": LEAST_FACTOR, "rate-too-low": MOST_FACTOR}


class RateAdvice(NamedTuple):
    """What to multiply the whole learning-rate schedule by: `factor`, likely between `low` and `high`.

    `factor` is 1 if the rate should stay, and None if the run cannot tell. `low` is None where any lower rate may
    be the best, and `high` where any higher one may. `noise_loss` is the part of the last loss that decaying the rate
    would remove, or None. `text` says all this, or why not.
    """

    factor: float | None
    low: float | None
    high: float | None
    noise_loss: float | None
    text: str

    def __str__(self) -> str:
        return self.text


def advise(history: History, findings: Sequence[Finding] = (), others: Sequence[History] = ()) -> RateAdvice:
    """`findings` are in the order in which to read them. `others` are the logs of the script's other optimizers."""
    if not findings:
        return advice_for(run_of(history, others))
    if factor := _FACTORS_OF_FINDINGS.get(findings[0].check):
        return _with_noise(far_off(factor), run_of(history, others).blocks)
    return cannot_tell(f"the finding `{findings[0].check}` comes first", "Fix it, and run again.")


def advice_for(run: Run) -> RateAdvice:
    if isinstance(balance := trusted_balance(run), Obstacle):
        return cannot_tell(*balance)
    epochs, notes = run.setup.epochs, []
    if epochs is None or epochs <= FEW_EPOCHS:
        advice = _advice_on(balance)
    elif balance.is_steepening and balance.factor > 1 / ABOUT_RIGHT:
        advice = _while_memorising(balance, epochs)
    else:
        advice = _advice_on(balance._replace(cost=balance.cost * (epochs / FEW_EPOCHS) ** _EPOCHS_POWER))
    if advice.factor and advice.factor >= 2 and (epochs is None or epochs > FEW_EPOCHS):
        repeats = "If your run repeats its data" if epochs is None else f"After {epochs:,} passes over the data"
        notes.append(f"{repeats}, a higher rate may overfit: compare the held-out losses.")
    if run.setup.shares_loss:
        notes.append("That is for all the optimizers of this loss together.")
    if run.is_trial:
        notes.append(f"That is for a run of {run.blocks.end:,} steps; a longer one often needs less.")
    return _with_noise(advice._replace(text=" ".join([advice.text, *notes])), run.blocks)


def _with_noise(advice: RateAdvice, blocks: Blocks) -> RateAdvice:
    if len(blocks.rate) < 2:
        return advice
    noise = _last_noise(blocks)
    return advice._replace(noise_loss=noise, text=f"{advice.text} {_noise_sentence(noise, blocks)}".rstrip())


def cannot_tell(reason: str, remedy: str) -> RateAdvice:
    return RateAdvice(None, None, None, None, f"Cannot tell the best learning rate: {reason}. {remedy}")


def far_off(factor: float) -> RateAdvice:
    """For `LEAST_FACTOR` or `MOST_FACTOR`, beyond which one run does not show how far off the rate is."""
    low, high, side = (None, 2 * factor, "lower") if factor < 1 else (factor / 2, None, "higher")
    text = f"Try {factor:g} times your learning rate, and run again: the best may be {side} still."
    return RateAdvice(float(factor), low, high, None, text)


def _advice_on(balance: Balance) -> RateAdvice:
    low, high = balance.factor_at(-1), balance.factor_at(1)
    factor, low, high = map(_round, (balance.factor, low / _UNCERTAINTY, high * _UNCERTAINTY))
    if 1 / ABOUT_RIGHT < balance.factor < ABOUT_RIGHT:
        return RateAdvice(1.0, low, high, None, "Your learning rate is about right.")
    if balance.factor == MOST_FACTOR or (balance.factor == LEAST_FACTOR and high < 1):
        return far_off(factor)
    if low < 1 < high and 0.5 < factor < 2:
        text = f"Your learning rate is about right, though {factor:g} times it may be a little better."
        return RateAdvice(factor, low, high, None, text)
    return RateAdvice(factor, low, high, None, f"Try {factor:g} times your learning rate ({low:g} to {high:g}).")


def _while_memorising(balance: Balance, epochs: int) -> RateAdvice:
    """For a loss that falls ever more steeply on repeated data. So does one whose rate is far too low."""
    passes, most = f"after {epochs:,} passes over the data", _round(balance.factor)
    if (factor := _round(balance.factor / _MEMORISING)) < 1.5:
        alone = "your rate is about right" if balance.factor < ABOUT_RIGHT else f"{most:g} times your rate is best"
        reason = f"by the training loss alone {alone}, but {passes} that loss may hide overfitting"
        return cannot_tell(reason, HELD_OUT)
    return RateAdvice(factor, 1.0, most, None, f"Try {factor:g} times your learning rate (1 to {most:g}).")


def _round(factor: float) -> float:
    return float(min(_ROUND_FACTORS, key=lambda choice: abs(math.log(choice / factor))))


def _last_rate(blocks: Blocks) -> float:
    """The rate at the last step: the line through the last two blocks' means, where it falls."""
    slope = (blocks.rate[-1] - blocks.rate[-2]) / (blocks.size[-1] + blocks.size[-2])
    return float(max(blocks.rate[-1] + min(slope, 0) * blocks.size[-1], 0))


def _last_noise(blocks: Blocks) -> float | None:
    """N at the last rate, from its mean for each unit of rate over the second half of the run."""
    late = blocks.where((blocks.first >= blocks.end / 2) & ~np.isnan(blocks.noise))
    if not len(late.rate) or not (rate := late.mean(late.rate)) > 0:
        return None
    return max(late.mean(late.noise), 0.0) * _last_rate(blocks) / rate


def _noise_sentence(noise: float | None, blocks: Blocks) -> str:
    if _last_rate(blocks) < _DECAYED * blocks.rate.max():
        return "Its decay has already removed most of the loss that gradient noise adds."
    if noise is None:
        return ""
    last = blocks.where(slice(-2, None))
    loss = last.mean(last.loss)
    if 0 < loss < 2 * noise:
        return "Decaying the rate towards the end would remove much of the present loss."
    amount = f"about {float(f'{noise:.2g}'):g}"
    return f"Of the present loss, {amount} is gradient noise, which decaying the rate would remove."
