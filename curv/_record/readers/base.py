"""What a reader is told, and what it may use."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from torch.optim import Optimizer

from curv._record.settings import RunSettings
from curv._record.step import RecordedStep
from curv._record.trained import Trained
from curv._record.transfers import Transfers

Tags = Callable[[], Mapping[str, float]]  # called once the values have come from the device


class ReaderContext(NamedTuple):
    trained: Trained
    transfers: Transfers
    settings: RunSettings
    write: Callable[[int, Mapping[str, float]], None]
    note: Callable[[str], None]  # for the verdict; the text follows the word "curv"


class Reader:
    """It changes nothing, and reads values through `context.transfers`, so that it never waits for a device.

    The first three events come on detailed steps alone."""

    subject = ""  # what it measures, for the note if it fails

    def __init__(self, context: ReaderContext) -> None:
        self.context = context

    def after_backward(self, step: RecordedStep) -> None:
        """The step's last pass still has its graph, and the script has not yet clipped its gradients."""

    def before_update(self, step: RecordedStep, optimizer: Optimizer | None) -> None:
        """With None, the update may come without a call of an optimizer, or may not come at all."""

    def after_update(self, step: RecordedStep) -> Tags | None:
        """The step's figures."""
        return None

    def after_step(self, step: RecordedStep, number: int) -> None:
        """On every step."""

    def after_other_step(self, is_discarded: bool) -> None:
        """Another optimizer has stepped. `is_discarded`: the passes so far are expected to be cleared unused."""

    def close(self) -> None:
        """The run is over."""
