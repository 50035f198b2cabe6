"""The fast path for the commonest loop: one optimizer on the CPU, with one `backward()` before each `step()`.

Python runs slowly between two large kernels, because the caches are cold. So between detailed steps, only the loss
and the rates are noted. At anything unexpected the recorder hands the pending pass to the general path.
"""

import threading
import weakref
from collections.abc import Sequence
from itertools import repeat
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from curv._record.run import RecordedRun
from curv._torch import skipped_by_compiler, version_of


class PlainLoop:
    """`loss` is that of the backward pass that awaits its step, or None."""

    def __init__(self, run: RecordedRun, optimizer: Optimizer) -> None:
        self.run, self._optimizer = run, weakref.ref(optimizer)
        self._slot, self._groups = run.sample_slot, len(optimizer.param_groups)
        self.loss: float | None = None
        self._version = 0
        self._rates: list[Any] | None = None

    def take_pass(self, roots: Sequence[Any], gradients: Sequence[Any]) -> bool:
        """Notes a finished backward pass. Returns False if it needs the general path."""
        root, parameter = roots[0], self._slot()
        if len(roots) > 1 or type(root) is not Tensor or not root.is_cpu or root.numel() != 1:
            return False
        if parameter is None or parameter.grad is None or threading.get_ident() != self.run.thread:
            return False
        loss = root.item() * gradients[0].item()
        if type(loss) is not float or self.run.schedule.is_jump(loss):
            return False
        self.loss, self._version, self._rates = loss, version_of(parameter), None
        return True

    @skipped_by_compiler
    def take_rates(self, optimizer: Optimizer) -> bool:
        """Notes the start of a step, without touching a tensor. Returns False if it needs the general path."""
        if self.loss is None or optimizer is not self._optimizer():
            return False
        groups = optimizer.param_groups
        if len(groups) != self._groups or {*map(type, groups)} != {dict}:
            return False
        self._rates = [*map(dict.get, groups, repeat("lr"))]
        return {*map(type, self._rates)} == {float}

    def log_step(self) -> bool:
        """Logs the step that has just ended. Returns False if it was not noted here."""
        if self.loss is None or self._rates is None:
            return False
        loss, self.loss = self.loss, None
        self.run.log_plain_step(loss, self._rates)
        return True

    def has_moved(self) -> bool:
        """Whether the weights have changed since the pending pass."""
        return (parameter := self._slot()) is not None and version_of(parameter) != self._version
