"""The way in: self-checked tapped passes of a workload, batch after batch."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn

from curv._budget import Budget
from curv._capture import check, interaction
from curv._capture.rules import mixes_examples
from curv._capture.tapped_pass import SwitchedTaps, TappedPass
from curv._errors import InteractionError
from curv._workload.batch import Batch
from curv._workload.parameters import describe
from curv._workload.workload import Workload


class Capture:
    """Runs while its workload is open. It remembers what it has checked from one `with` to the next."""

    def __init__(
        self, workload: Workload, budget: Budget, check: bool = True, observe: Callable[[Tensor], Any] | None = None
    ) -> None:
        self.workload, self.budget, self.check = workload, budget, check
        self.parameters, self.device = workload.parameters, workload.device
        self.general: set[str] = set()  # the parameters that take the general route
        self._observe = observe
        self._checked: set[str] = set()
        self._taps: SwitchedTaps | None = None

    def __enter__(self) -> "Capture":
        self.workload.__enter__()
        return self

    def __exit__(self, *error: object) -> None:
        self.workload.__exit__(*error)

    def _install(self) -> SwitchedTaps:
        taps, cleanup = SwitchedTaps(self.workload, self._observe), self.workload.cleanup
        cleanup.callback(taps.recorder.remove)
        cleanup.callback(setattr, self, "_taps", None)

        def refuse(name: str, reason: str, layer: nn.Module, args: Any) -> None:
            if taps.recorder.enabled:
                raise InteractionError(f"The examples interact in {describe(name, layer)}: {reason}.")

        for name, layer in self.workload.model.named_modules():
            if reason := mixes_examples(layer):
                cleanup.enter_context(layer.register_forward_pre_hook(partial(refuse, name, reason)))
        return taps

    def run(self, batch: Batch) -> TappedPass:
        """Checked on the first batch of more than one example, and whenever a further parameter is used."""
        self._taps = self._taps or self._install()
        tapped = TappedPass(self.workload, batch, self._taps, self.general, self.budget)
        is_new = not (self._checked and tapped.used <= self._checked)
        if self.check and is_new:
            check.require_visible(tapped)
            if batch.size > 1:
                interaction.require_independence(tapped)
                self._checked |= tapped.used
        if self.check and (is_new or tapped.reorders):
            self.general |= check.failing_parameters(tapped)
        return tapped
