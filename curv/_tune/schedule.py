"""The learning-rate schedule of the user's run, from a name, a function or a torch scheduler."""

import copy
import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, ReduceLROnPlateau

from curv._budget import Deadline
from curv._errors import InputError, attempt
from curv._options import choice, number

Multiplier = Callable[[float], float]

NAMED: dict[str, Multiplier] = {
    "constant": lambda fraction: 1.0,
    "linear": lambda fraction: 1 - fraction,
    "cosine": lambda fraction: (1 + math.cos(math.pi * fraction)) / 2,
}
_SAMPLES, _SPENT = 256, 0.01


@dataclass(frozen=True)
class Schedule:
    """`multiplier` maps a fraction of the run, from 0 to 1, to a factor on the peak rate."""

    name: str
    multiplier: Multiplier

    @classmethod
    def named(cls, name: str) -> "Schedule":
        return cls(choice("schedule", name, list(NAMED)), NAMED[name])

    @classmethod
    def of(cls, given: Any) -> "Schedule":
        """From a name or a function. A function that is 1 throughout is named "constant", and any other "custom"."""
        if isinstance(given, str):
            return cls.named(given)
        if not callable(given):
            raise InputError(
                f"`schedule` must be {', '.join(NAMED)}, a scheduler, or a function from the fraction of the run "
                f"(0 to 1) to a multiplier, not {given!r}."
            )
        values = {cls("custom", given).at(step, _SAMPLES) for step in range(_SAMPLES)}
        if values == {0}:
            raise InputError("`schedule` is 0 throughout. It gets the fraction of the run, from 0 to 1, not the step.")
        return cls("constant" if values == {1} else "custom", given)

    def at(self, step: int, steps: int) -> float:
        """The multiplier of step 0, 1, ... in a run of `steps`. Taking the step's middle wastes none at a rate of 0."""
        fraction = (step + 0.5) / steps
        return number(f"schedule({fraction:.3g})", self.multiplier(fraction))

    @property
    def final_share(self) -> float:
        """The last multiplier over the largest: 1 at a constant rate, and about 0 after a full decay."""
        values = [self.at(step, _SAMPLES) for step in range(_SAMPLES)]
        return values[-1] / max(values)


def peak_rate(group: dict[str, Any]) -> float:
    """The rate of a parameter group that its scheduler multiplies."""
    return float(group.get("max_lr", group.get("initial_lr", group.get("lr"))) or 0)


def can_be_read(scheduler: Any) -> bool:
    """Whether it is a torch scheduler whose rates do not depend on a metric."""
    return isinstance(scheduler, LRScheduler) and not isinstance(scheduler, ReduceLROnPlateau)


def read_scheduler(scheduler: LRScheduler, updates: float, model: nn.Module, deadline: Deadline) -> Multiplier:
    """The first group's multiplier over the scheduler's next `updates` calls of `step()`. It is left unchanged."""
    multiplier = _coming_multipliers(scheduler, updates, model, deadline)
    # The peak that makes up for such multipliers would destroy a run whose scheduler starts anew.
    if max(multiplier(step / _SAMPLES) for step in range(_SAMPLES)) < _SPENT:
        raise InputError(
            f"The scheduler's rate stays under {_SPENT:.0%} of its peak from here on. Pass a new scheduler, or a name "
            "or a function as `schedule`."
        )
    return multiplier


def _coming_multipliers(scheduler: LRScheduler, updates: float, model: nn.Module, deadline: Deadline) -> Multiplier:
    if not can_be_read(scheduler):
        raise InputError(f"The rates of {type(scheduler).__name__} depend on the run. Pass a function as `schedule`.")
    if type(scheduler) is LambdaLR:  # a long run need not be stepped through
        first, function = scheduler.last_epoch, scheduler.lr_lambdas[0]
        return lambda fraction: function(first + int(fraction * updates))
    groups: list[dict[str, Any]] = [group | {"params": [torch.zeros(())]} for group in scheduler.optimizer.param_groups]
    stand_in = torch.optim.SGD([{"params": group["params"]} for group in groups])
    stand_in.param_groups = copy.deepcopy(groups)
    twin = copy.deepcopy(scheduler, {id(scheduler.optimizer): stand_in, id(model): model})
    rates = [float(groups[0]["lr"])]
    with warnings.catch_warnings(), attempt():  # OneCycleLR raises after its last step
        warnings.filterwarnings("ignore", ".*optimizer.step")
        while len(rates) < updates and not deadline.has_used():
            twin.step()
            rates.append(float(stand_in.param_groups[0]["lr"]))
    multipliers = np.array(rates) / (peak_rate(groups[0]) or math.nan)
    return lambda fraction: multipliers[min(int(fraction * updates), len(multipliers) - 1)]
