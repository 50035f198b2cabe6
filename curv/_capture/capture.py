"""The way in to capture: self-checked traces of a model, batch after batch."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from torch import Tensor, nn

from curv._budget import Budget
from curv._capture import check, interaction
from curv._capture.rules import mixes_examples
from curv._capture.tapped_pass import Taps, Trace
from curv._capture.taps import describe
from curv._errors import CurvError
from curv._workload.batch import Batch
from curv._workload.loss import LossFunction
from curv._workload.workload import Runner


class Probe(Runner):
    """A runner that can also trace. It may be entered again, and remembers what it has checked."""

    def __init__(
        self,
        model: nn.Module,
        loss: LossFunction | None,
        params: str | Iterable[str] | None = None,
        check: bool = True,
        precise: bool = True,
        memory_limit: float | None = None,
        observe: Callable[[Tensor], Any] | None = None,
    ) -> None:
        super().__init__(model, loss, params, precise)
        self.budget = Budget(memory_limit, self.device)
        self.general: set[str] = set()  # the parameters that take the general route
        self._check, self._observe = check, observe
        self._checked: set[str] = set()
        self._taps: Taps | None = None

    def _install(self) -> Taps:
        taps = Taps(self, self._observe)
        self._cleanup.callback(taps.recorder.remove)
        self._cleanup.callback(setattr, self, "_taps", None)

        def refuse(name: str, reason: str, layer: nn.Module, args: Any) -> None:
            if taps.recorder.enabled:
                raise CurvError(f"The examples interact in {describe(name, layer)}: {reason}.")

        for name, layer in self.model.named_modules():
            if reason := mixes_examples(layer):
                self._cleanup.enter_context(layer.register_forward_pre_hook(partial(refuse, name, reason)))
        return taps

    def trace(self, batch: Batch) -> Trace:
        """Checked on the first batch of more than one example, and whenever a further parameter is used."""
        self._taps = self._taps or self._install()
        trace = Trace(self, batch, self._taps, self.general, self.budget)
        is_new = not (self._checked and trace.used <= self._checked)
        if self._check and is_new:
            check.require_visible(trace)
            if batch.size > 1:
                interaction.require_independence(trace)
                self._checked |= trace.used
        if self._check and (is_new or trace.reorders):
            self.general |= check.failing_parameters(trace)
        return trace
