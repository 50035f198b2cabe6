"""The base class of readers, which compute statistics from events in the training loop."""

from collections import deque
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from curv._record.backward import RecordedBackward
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
    describe: Callable[[str, Any], None]  # logs a dict, list or text under a tag; `History.details` has the latest
    step_number: Callable[[], int]  # of the step in progress
    losses: deque[tuple[int, float, float]]  # each logged step with its loss and highest rate, until a reader takes it
    all_optimizers: Callable[[], list[Optimizer]]  # the live ones of the process


class GradientCall(NamedTuple):
    name: str  # "clip", "zero_grad" or "unscale"
    number: Tensor | float | None = None  # a clip's limit, or a GradScaler's scale
    parameters: list[Tensor] | None = None  # that a clip was given


class Reader:
    """Computes one kind of statistic. It modifies nothing, and reads through `context.transfers` to avoid syncs.

    The events up to `after_update` come only on detailed steps.
    """

    subject = ""  # what it measures, for the note if it fails
    wants_every_step = False  # keeps the loop off the fast path, which does not call `after_step`

    def __init__(self, context: ReaderContext) -> None:
        self.context = context

    def before_backward(self, step: RecordedStep, backward: RecordedBackward) -> None:
        """Called before each backward pass of the process, which may turn out to belong to another run."""

    def after_backward(self, step: RecordedStep) -> None:
        """Called after each backward pass, while its graph exists and before the script clips the gradients."""

    def before_call(self, step: RecordedStep) -> None:
        """Called before the script clips, clears or unscales any gradients, which may be another run's."""

    def after_call(self, step: RecordedStep, call: GradientCall) -> None:
        """Called after that call. For "unscale" it comes before the gradients are divided."""

    def before_update(self, step: RecordedStep, optimizer: Optimizer | None) -> None:
        """Called before the update. `optimizer` is None without a `step()` call; there may then be no update."""

    def after_update(self, step: RecordedStep) -> Tags | None:
        """Returns a function that gives the step's scalars by tag, or None."""
        return None

    def after_step(self, step: RecordedStep, number: int) -> None:
        """Called after every step that is not on the fast path, detailed or not."""

    def after_other_step(self, is_discarded: bool) -> None:
        """Another optimizer has stepped. `is_discarded`: the passes so far are expected to be cleared unused."""

    def after_eval(self, module: nn.Module) -> None:
        """The script has called `eval()` on a module, which may be another model's. Only the first calls are told."""

    def after_batches(self, dataset: int, count: int) -> None:
        """A DataLoader has given 1, 2, 4, 8... batches of a pass, and is asked for more. `dataset` is an id."""

    def at_end(self) -> None:
        """Called once the last step is logged, and before `close`."""

    def close(self) -> None:
        """The run is over."""
