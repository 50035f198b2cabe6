"""Starts each sharpness measurement, shares its result between the ranks, and logs it."""

import math
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from torch import Tensor

from curv import _torch
from curv._distributed import Ranks
from curv._logs.tags import layer_shares
from curv._monitor.log import MonitorLog
from curv._monitor.sharpness import Sharpness, SharpnessListener
from curv._monitor.time_share import MeasurementSchedule


class SharpnessLog:
    """Rank 0 measures its own batch, and sends the result. `optimizer` is the one whose rate is limited."""

    def __init__(self, optimizer: Any, scaler: Any, ranks: Ranks) -> None:
        self.optimizer, self._scaler, self._ranks = optimizer, scaler, ranks
        self.last = Sharpness(math.nan, {})
        self.listener: SharpnessListener | None = None
        self._passes = 1

    def start(self, parameters: Mapping[str, Tensor], schedule: MeasurementSchedule, hooks: ExitStack) -> None:
        """Listen to the coming step, for as long as `hooks` is open."""
        self.listener = listener = SharpnessListener(
            parameters,
            self.optimizer,
            self._scaler,
            passes=self._passes,
            verified=not math.isnan(self.last.value),
            timing=schedule.timing(),
        )
        hooks.callback(setattr, self, "listener", None)
        if any(map(_torch.is_sharded, parameters.values())):
            listener.failure = "the parameters are sharded"
        elif self._ranks.index == 0:
            hooks.enter_context(_torch.before_backward(listener.listen))

    def finish(self, listener: SharpnessListener, step: int, log: MonitorLog, schedule: MeasurementSchedule) -> None:
        found, skipped, failure = self._ranks.gather((listener.result(), listener.skipped, listener.failure))[0]
        if failure:
            log.warn_once(f"stops measuring the sharpness: {failure.splitlines()[0].rstrip('.')}")
            schedule.cancel("sharpness_every")
        elif found:
            self.last, self._passes = found, max(listener.passes, 1)
            log.scalars(step, lambda: _tags(found))
        if skipped:
            log.warn_once(f"skips {skipped}")


def _tags(found: Sharpness) -> dict[str, float]:
    values = {
        "hessian/sharpness": found.value,
        "hessian/preconditioned_sharpness": found.preconditioned if found.is_adaptive else math.nan,
        "hessian/max_learning_rate": found.rate,
    }
    known = {tag: value for tag, value in values.items() if not math.isnan(value)}
    return known | layer_shares("sharpness_share", found.shares)
