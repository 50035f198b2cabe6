"""A Monitor's sharpness, from one measured step to the next."""

import math
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn

from curv import _torch
from curv._distributed import Ranks
from curv._monitor.log import MonitorLog, layer_shares
from curv._monitor.sharpness import SharpnessWatch
from curv._monitor.time_share import Schedule


class SharpnessLog:
    """The leading rank measures its own batch, and tells the others. `optimizer` is the one whose rate is limited."""

    def __init__(self, model: nn.Module, optimizer: Any, scaler: Any, ranks: Ranks) -> None:
        self._model, self.optimizer, self._scaler, self._ranks = model, optimizer, scaler, ranks
        self.value = self.rate = math.nan
        self.watch: SharpnessWatch | None = None
        self._passes = 1

    def start(self, parameters: Mapping[str, Tensor], schedule: Schedule, hooks: ExitStack) -> None:
        """Watch the coming step, for as long as `hooks` is open."""
        self.watch = watch = SharpnessWatch(
            self._model,
            parameters,
            self.optimizer,
            self._scaler,
            passes=self._passes,
            verified=not math.isnan(self.value),
            ranks=self._ranks.count,
            timing=schedule.timing(),
            seconds=schedule.seconds_for("sharpness_every"),
        )
        hooks.callback(setattr, self, "watch", None)
        if any(map(_torch.is_sharded, parameters.values())):
            watch.failure = "the parameters are sharded"
            return
        if _torch.compiler_is_loaded():  # a compiled graph has no second derivative
            hooks.enter_context(_torch.eager)
        if self._ranks.index == 0:
            hooks.enter_context(_torch.lazy_plain_forms)
            hooks.enter_context(_torch.with_visible_checkpoints)
            hooks.enter_context(_torch.before_backward(watch.listen))

    def finish(self, watch: SharpnessWatch, step: int, log: MonitorLog, schedule: Schedule) -> None:
        found, failure = self._ranks.gather((watch.result(), watch.failure))[0]
        if failure:
            log.warn_once(f"stops measuring the sharpness: {failure.splitlines()[0].rstrip('.')}")
            schedule.cancel("sharpness_every")
        elif found:
            log.explain_sharpness(found, step)
            if found.is_hurried:
                schedule.was_hurried("sharpness_every")
            self.value, self._passes = found.value, max(watch.passes, 1)
            values = {"hessian/sharpness": found.value} | layer_shares("sharpness_share", found.shares)
            if found.rate is not None:
                self.rate = values["hessian/max_learning_rate"] = found.rate
            log.scalars(step, lambda: values)
