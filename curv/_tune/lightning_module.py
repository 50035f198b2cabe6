"""Reads the optimizers, the scheduler and the run's length from a LightningModule."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from curv._errors import InputError, from_signal_handler


@dataclass(frozen=True)
class Configuration:
    """The `scheduler` steps once in `frequency` epochs if `by_epoch`, and else once in that many steps."""

    optimizers: Any
    scheduler: Any = None
    by_epoch: bool = False
    frequency: int = 1
    trainer: Any = None

    def steps_between_updates(self, epoch_steps: float) -> float:
        """NaN if that depends on `epoch_steps`, the steps in an epoch, and those are NaN."""
        return self.frequency * (epoch_steps if self.by_epoch else 1)

    def remaining_steps(self, epoch_steps: float) -> int | None:
        """Of the attached Trainer's run, or of a whole one if that has ended. None if unknown."""
        if self.trainer is None:
            return None
        limits = self.trainer.max_steps, (self.trainer.max_epochs or 0) * epoch_steps
        total = min((math.ceil(limit) for limit in limits if limit > 0), default=None)
        return total and (total if self.trainer.state.finished else max(total - self.trainer.global_step, 0) or total)


def configuration_of(model: nn.Module) -> Configuration:
    """The optimizers and first scheduler of its Trainer's run, or new ones if that has ended or not begun."""
    if not hasattr(model, "configure_optimizers"):
        raise InputError("Pass `optimizer=`: the one that you train with, or a list of them.")
    if not getattr(model, "automatic_optimization", True):
        raise InputError(
            "This module steps its own optimizers. Pass `optimizer=`, and a `training_step=` that does not."
        )
    try:
        trainer: Any = model.trainer
    except (AttributeError, RuntimeError) as error:  # Lightning raises the latter when none is attached
        if from_signal_handler(error):
            raise
        trainer = None
    if (optimizers := getattr(trainer, "optimizers", None)) and not trainer.state.finished:
        entry: Any = next(map(vars, trainer.lr_scheduler_configs), None)
    else:
        try:
            optimizers = model.configure_optimizers()  # type: ignore[operator]
        except RuntimeError as error:
            if from_signal_handler(error):
                raise
            raise InputError(
                f"`configure_optimizers` failed outside a Trainer ({error}). Pass `optimizer=` and `schedule=`."
            ) from error
        entry = _first_scheduler(optimizers)
    entry = entry if isinstance(entry, Mapping) else {"scheduler": entry}
    by_epoch = entry.get("interval", "epoch") == "epoch"
    return Configuration(optimizers, entry["scheduler"], by_epoch, entry.get("frequency", 1), trainer)


def _first_scheduler(configured: Any) -> Any:
    """The scheduler, or the dict that describes it, in any form that `configure_optimizers` may return."""
    match configured:
        case {"lr_scheduler": entry} | [{"lr_scheduler": entry}, *_] | [[*_], [entry, *_]]:
            return entry
    return None
